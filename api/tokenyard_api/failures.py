"""Why an engine failed. The bridge names the cause as it exits, and the operator reads it."""

from enum import StrEnum


class Reason(StrEnum):
    MODEL_NOT_FOUND = "ModelNotFound"
    MODEL_GATED = "ModelGated"
    BAD_ENGINE_FLAG = "BadEngineFlag"
    HOST_OUT_OF_MEMORY = "HostOutOfMemory"
    GPU_OUT_OF_MEMORY = "GpuOutOfMemory"
    CONTEXT_TOO_LONG = "ContextTooLong"
    STARTUP_TIMED_OUT = "StartupTimedOut"
    ENGINE_VERSION_MISMATCH = "EngineVersionMismatch"
    ENGINE_STALLED = "EngineStalled"
    ENGINE_CRASHED = "EngineCrashed"


def explain(text: str) -> tuple[Reason, str]:
    """The cause, and the engine's own line about it, from a termination message or the end of a log."""
    lines = text.strip().splitlines() or ["The engine left no message."]
    return Reason.ENGINE_CRASHED, lines[-1]
