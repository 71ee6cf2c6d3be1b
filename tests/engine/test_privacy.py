"""No prompt or answer in an engine's log."""

import json
import logging

import pytest

from tests.engine.calls import connect, request
from tests.support.processes import eventually
from tests.support.tiny_text import launch_tiny

pytestmark = pytest.mark.vllm

SECRET = "Quetzalcoatl"
# Makes the engine fail in the first step of a request that has the seed 13.
FAULT = """
from vllm.v1.worker.cpu_worker import CPUWorker

execute, sample = CPUWorker.execute_model, CPUWorker.sample_tokens

def note(self, step):
    self.doomed = any(new.sampling_params.seed == 13 for new in step.scheduled_new_reqs)
    return execute(self, step)

def fail(self, *more):
    assert not self.doomed, "A made-up fault"
    return sample(self, *more)

CPUWorker.execute_model, CPUWorker.sample_tokens = note, fail

class Fault:
    pass
"""


@pytest.fixture
def log(caplog):
    from tokenyard_worker.bridge.compat.privacy import withhold_content

    factory, logger = logging.getLogRecordFactory(), logging.getLogger("vllm")
    withhold_content()
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
    logging.setLogRecordFactory(factory)


def test_a_parser_that_fails_says_so_without_the_arguments(vllm_config, log):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.tokenizers import cached_tokenizer_from_config
    from vllm.tool_parsers.pythonic_tool_parser import PythonicToolParser
    from vllm.tool_parsers.utils import compute_tool_delta

    parser = PythonicToolParser(cached_tokenizer_from_config(vllm_config.model_config))
    parsed = parser.extract_tool_calls(f"[note(text={SECRET}.x)]", ChatCompletionRequest(messages=[]))
    assert not parsed.tools_called
    # This one puts its message together by itself.
    call = type("Call", (), {"function": type("Function", (), {"arguments": SECRET})})
    with pytest.raises(ValueError):
        compute_tool_delta("", call, 0, "}")
    assert "Error in extracting tool call" in log.text and "pythonic_tool_parser.py" in log.text
    assert SECRET not in log.text


@pytest.mark.exhaustive
def test_a_crash_in_a_moved_streams_first_step_logs_neither_its_tokens_nor_its_fields(tmp_path, tiny_model):
    (tmp_path / "fault.py").write_text(FAULT)
    env = {"PYTHONPATH": str(tmp_path)}
    with launch_tiny(tmp_path, tiny_model, "--worker-extension-cls=fault.Fault", env=env) as engine:
        with connect(engine.wait_ready()) as connection:
            sampling = json.dumps({"seed": 13, "bad_words": [SECRET]}).encode()
            connection.start(
                {"request": request([5, 6]), "sent": [31337, 31338], "native_sampling": sampling}
            )
            eventually(lambda: engine.process.popen.poll() is not None, 120)
        log = engine.process.output()
    assert "A made-up fault" in log and "Dumping scheduler output" in log
    assert "31337, 31338" not in log and SECRET not in log
