"""The fast way to vLLM's outputs.

For each token, vLLM builds several objects and wakes a task, which costs more than the rest of the
bridge together. The tap does without both. It has vLLM call each follower directly, and it takes the
commonest output of all, a plain request's token in mid-stream, before vLLM's output processor sees it.
For those it keeps the processor's books itself, so vLLM's metrics stay true.

None of this is public. With TOKENYARD_OUTPUT_TAP=0, `Follower.drain` does the job instead.
"""

import os
from typing import Any

from tokenyard_worker.bridge.follower import Follower


def tap_wanted() -> bool:
    return os.environ.get("TOKENYARD_OUTPUT_TAP") != "0"


class Tap:
    def __init__(self, processor: Any) -> None:
        self._processor, self._process_slowly = processor, processor.process_outputs
        # By vLLM's own id for the request.
        self._plain: dict[str, tuple[Follower, Any]] = {}
        processor.process_outputs = self._process

    def attach(self, collector: Any, follower: Follower) -> None:
        request_id = collector.request_id

        def put(output: Any) -> None:
            follower.put(output)
            if follower.done:
                self._plain.pop(request_id, None)

        collector.put = put
        state = self._processor.request_states.get(request_id)
        if follower.plain and state and state.stream_interval == 1:
            self._plain[request_id] = follower, state
        if collector.output is not None:
            put(collector.output)

    def _process(self, outputs: list[Any], timestamp: float, iteration: Any, **more: Any) -> Any:
        rest, plain, count = [], self._plain, 0
        for output in outputs:
            entry = plain.get(output.request_id)
            if (
                entry is None
                or entry[1].is_prefilling
                or output.finish_reason is not None
                or output.events is not None
                or output.error is not None
                or output.watermarking is not None
                or output.new_sampling_mask is not None
                or output.num_nans_in_logits
            ):
                rest.append(output)
                continue
            follower, state = entry
            tokens, stats = output.new_token_ids, state.stats
            for token in tokens:
                follower.sink.token(token)
            count += (size := len(tokens))
            follower.count += size
            state.detokenizer.token_ids += tokens
            iteration.inter_token_latencies_iter.append(timestamp - stats.last_token_ts)
            stats.num_generation_tokens += size
            stats.last_token_ts = timestamp
        if count:
            iteration.num_generation_tokens += count
        return self._process_slowly(rest, timestamp, iteration, **more)
