"""Orders a window of requests for throughput, which an offline job can do and a server cannot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from orchestrator.engine.request import Request

_PREFIX_STEP = 64  # tokens; a shorter common prefix does not repay shared-prefix attention


def _get_duration_key(request: Request) -> tuple[int, int]:
    return request.max_new_tokens, request.max_length


def order_requests(requests: Iterable[Request]) -> list[Request]:
    """Make requests with a common prefix consecutive, and otherwise start with the longest outputs.

    A prefix is then computed once, attended to jointly, and freed after its last user. Short requests fill the gaps
    at the end of the job. This is a depth-first walk of the prompts' prefix tree, longest request first.
    """
    ordered = []
    stack = [(0, sorted(requests, key=_get_duration_key, reverse=True))]
    while stack:
        depth, members = stack.pop()
        if len(members) == 1:
            ordered += members
            continue
        branches = defaultdict(list)
        for request_index, request in enumerate(members):
            tokens = tuple(request.prompt_token_ids[depth : depth + _PREFIX_STEP])
            branches[tokens if len(tokens) == _PREFIX_STEP else request_index].append(request)
        stack += [(depth + _PREFIX_STEP, branch) for branch in reversed(branches.values())]
    return ordered
