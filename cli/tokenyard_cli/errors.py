"""What ends a command early, and with which exit code. Code 2 is for a wrong command line."""


class Failure(Exception):
    """The file, the deployment or the request is at fault."""

    exit_code = 1


class Unreachable(Failure):
    """No answer could be had: kubectl is missing, or the cluster or the server does not respond."""

    exit_code = 3
