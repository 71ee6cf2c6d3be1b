from tokenyard_cli.main import app

app(prog_name="tokenyard")
