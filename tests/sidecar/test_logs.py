import json
import logging
import sys

from tokenyard_api.logs import JsonFormatter


def test_a_record_is_one_line_of_json_whatever_it_holds():
    try:
        raise ValueError("cause")
    except ValueError:
        fields = {"msg": 'two\n"%s"', "args": ("lines",), "levelname": "ERROR", "exc_info": sys.exc_info()}
    record = logging.makeLogRecord(fields | {"path": b"\xff", "component": "forged"})
    (line,) = JsonFormatter("sidecar").format(record).splitlines()

    entry = json.loads(line)
    assert (entry["message"], entry["level"], entry["component"]) == ('two\n"lines"', "error", "sidecar")
    assert entry["exception"].endswith("ValueError: cause") and "path" in entry
