"""`tokenyard up`: the containers that `render` describes, as processes on this machine."""
