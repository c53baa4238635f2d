"""Property tests of the real engine loop: under any limits, each sequence attends to exactly its own tokens."""

import hashlib
import random
from collections import deque
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.engine.engine import EngineCore
from orchestrator.engine.request import CompletionOutput, PoolingParams, Request, RequestOutput, SamplingParams
from orchestrator.engine.scheduler import Scheduler
from orchestrator.forward_batch import KV_BLOCK_SIZE, SEED_COLUMN, SamplerOutput
from orchestrator.job.request_order import order_requests
from orchestrator.kernels.reference import ReferenceKernels
from orchestrator.plan import SchedulerConfig

VOCAB_SIZE = 25
CANDIDATE_COUNT = 12
RANDOM_SEEDS = st.integers(0, 2**32)


def create_candidates(rng):
    return rng.sample(range(VOCAB_SIZE), CANDIDATE_COUNT), sorted(
        (-rng.random() for _ in range(CANDIDATE_COUNT)), reverse=True
    )


CANDIDATE_LISTS = [create_candidates(random.Random(seed)) for seed in range(1009)]


def compute_candidates(encoder_token_ids, token_ids, seed):
    """A model whose (token ids, scores) change with any input. It often repeats itself, so drafts are accepted."""
    context_hash = hash((*encoder_token_ids, -1, *token_ids, seed))
    candidates, scores = CANDIDATE_LISTS[context_hash % len(CANDIDATE_LISTS)]
    if len(token_ids) > 3 and token_ids[-3] < VOCAB_SIZE and context_hash % 10 < 7:
        candidates = [token_ids[-3], *(token for token in candidates if token != token_ids[-3])][:CANDIDATE_COUNT]
    return candidates, scores


def hash_context(encoder_token_ids, token_ids):
    return hash((*encoder_token_ids, -1, *token_ids))


class HostTokens:
    def __init__(self, output):
        self.output = output

    def copy_to_host_async(self, kernels):
        return lambda: self.output


class TokenCacheRunner:
    """Runs batches as a model runner does, with token ids in place of keys, and checks the scheduler's limits."""

    def __init__(self, config, is_single_stage):
        self.config = config
        self.is_single_stage = is_single_stage
        self.slots = np.full((config.num_kv_blocks, KV_BLOCK_SIZE), -1)
        self.submitted = deque()
        self.encoder_output = []
        self.previous_token_ids = None
        self.batches = []

    def submit_batch(self, batch):
        assert self.is_single_stage or not batch.has_placeholders
        self.submitted.append((batch, self.encoder_output[: len(batch.cross_slot_mapping)]))
        self.encoder_output = []

    def execute_next_batch(self):
        batch, encoder_output = self.submitted.popleft()
        self.batches.append(batch)
        assert len(self.batches) < 10**5
        assert not self.encoder_output, "an encoder output was overwritten before it was sent"
        if batch.blocks_to_copy is not None:
            sources, targets = batch.blocks_to_copy.T
            assert not set(sources) & set(targets)
            self.slots[targets] = self.slots[sources]
        self.slots.ravel()[batch.cross_slot_mapping] = encoder_output
        if batch.encoder:
            assert len(batch.encoder.token_ids) <= self.config.max_num_encoder_tokens
            assert len(batch.encoder.attention_metadata.seq_lens) <= self.config.max_num_requests
            self.encoder_output = batch.encoder.token_ids.tolist()
        return self.run_decoder(batch) if batch.decoder else None

    def run_decoder(self, batch):
        token_ids = batch.decoder.token_ids
        assert len(token_ids) <= self.config.max_num_batched_tokens
        assert len(batch.logits_indices) <= self.config.max_num_seqs + self.config.max_num_draft_tokens
        if batch.has_placeholders:
            token_ids = [self.previous_token_ids[~token, 0] if token < 0 else token for token in token_ids]
        assert min(token_ids) >= 0
        self.slots.ravel()[batch.decoder.slot_mapping] = token_ids
        contexts = self.read_contexts(batch.decoder.attention_metadata, causal=True)
        assert [len(context) - 1 for context in contexts] == batch.decoder.positions.tolist()
        cross_metadata = batch.cross_attention_metadata
        cross_contexts = self.read_contexts(cross_metadata, causal=False) if cross_metadata else [[]] * len(contexts)
        inputs = [(cross_contexts[index], contexts[index]) for index in batch.logits_indices]
        if not inputs:
            return None
        if batch.sampling_metadata is None:
            return torch.tensor([hash_context(*pair) for pair in inputs])
        params = batch.sampling_metadata.params
        seeds = [0] * len(inputs) if params is None else [int(row[SEED_COLUMN]) if row[0] else 0 for row in params]
        candidates = [compute_candidates(*pair, seed) for pair, seed in zip(inputs, seeds, strict=True)]
        self.previous_token_ids = np.array([token_ids for token_ids, _ in candidates])
        scores = np.array([scores for _, scores in candidates], np.float32)
        return HostTokens(SamplerOutput(self.previous_token_ids, scores, scores, scores))

    def read_contexts(self, metadata, causal):
        """Return the tokens that each query attends to."""
        contexts = []
        previous_blocks = []
        for _, query_len, seq_len, offset, shared_length in np.array(metadata[:5]).T.tolist():
            blocks = metadata.block_tables[offset : offset - (-seq_len // KV_BLOCK_SIZE)].tolist()
            shared_blocks = shared_length // KV_BLOCK_SIZE
            assert blocks[:shared_blocks] == previous_blocks[:shared_blocks]
            assert not shared_length or shared_length <= seq_len - query_len
            keys = self.slots[blocks].ravel()[:seq_len].tolist()
            contexts += [keys[: seq_len - query_len + query + 1] if causal else keys for query in range(query_len)]
            previous_blocks = blocks
        return contexts


def run_engine(requests, config, microbatch_count=1, async_scheduling=False, is_single_stage=True):
    """Return the outputs by request id, and the batches that ran."""
    scheduler = Scheduler(config, microbatch_count, async_scheduling)
    runner = TokenCacheRunner(config, is_single_stage)
    engine = EngineCore(scheduler, runner, ReferenceKernels())
    engine.token_bytes[:] = [b"%c" % (ord("a") + token) for token in range(VOCAB_SIZE)]
    arrivals = deque(requests)
    outputs = []
    while arrivals or not engine.is_idle:
        for _ in range(min(len(arrivals), 10)):
            engine.add_request(arrivals.popleft())
        outputs += engine.step()[0]
    assert scheduler.kv_cache.pool.available_count == config.num_kv_blocks
    assert not scheduler.kv_cache.pool.ref_counts.any()
    assert scheduler.batch.sequence_count == 0
    return sorted(outputs, key=lambda output: output.request_id), runner.batches


def count_decoder_tokens(batches):
    return sum(len(batch.decoder.token_ids) for batch in batches if batch.decoder)


def generate_sample(request, sample_index):
    params = request.sampling_params
    token_ids = list(request.prompt_token_ids)
    logprobs = []
    finish_reason = "length"
    while len(logprobs) < request.max_new_tokens and finish_reason == "length":
        identity = f"{params.seed} {request.request_id} {sample_index} {len(token_ids)}".encode()
        seed = int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest()) >> 11 if params.do_sample else 0
        candidates, scores = compute_candidates(request.encoder_token_ids, token_ids, seed)
        token_ids.append(candidates[0])
        logprobs.append(float(np.float32(scores[0])))
        text = "".join(chr(ord("a") + token) for token in token_ids)
        if candidates[0] in params.eos_token_id or text.endswith(params.stop_strings):
            finish_reason = "stop"
    new_token_ids = token_ids[len(request.prompt_token_ids) :]
    return CompletionOutput(new_token_ids, finish_reason, logprobs if params.logprobs else [])


def generate_unbatched(request):
    """Beam search's rules are tested against transformers elsewhere. Here it must not depend on the limits."""
    params = request.sampling_params
    if params.num_beams > 1:
        return run_engine([request], SchedulerConfig(1, 8, 200, 200, 200, 200))[0][0]
    completions = [generate_sample(request, index) for index in range(params.num_return_sequences)]
    return RequestOutput(request.request_id, completions)


def create_generation_requests(rng):
    has_encoder = rng.random() < 0.4
    common_prefix = [rng.randrange(9) for _ in range(60)]
    requests = []
    for request_id in range(rng.randint(1, 14)):
        token_ids = common_prefix[: rng.choice([0, 16, 33, 60])] + [rng.randrange(9) for _ in range(rng.randint(1, 20))]
        decoding_options = rng.choice(
            [
                {},
                {"do_sample": True},
                {"num_beams": 3, "num_return_sequences": 2},
                {"do_sample": True, "num_return_sequences": 4},
            ]
        )
        params = SamplingParams(
            eos_token_id=rng.choice([(), (0,), (0, 1, 2)]),
            stop_strings=rng.choice([(), ("de", "f")]),
            logprobs=rng.random() < 0.3,
            seed=rng.choice([0, -7, 2**200]),
            **decoding_options,
        )
        inputs = (token_ids, common_prefix[: rng.choice([1, 1, 20])]) if has_encoder else ([], token_ids)
        requests.append(Request(request_id, *inputs, rng.choice([1, 3, 30, 70]), 0, params))
    return requests


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(RANDOM_SEEDS)
def test_generation_matches_each_request_alone(seed):
    rng = random.Random(seed)
    requests = create_generation_requests(rng)
    max_sequence_count = max(request.sampling_params.sequence_count for request in requests)
    token_count = max_sequence_count + rng.choice([0, 7, 100])
    min_blocks = max(request.count_kv_blocks(request.max_new_tokens) for request in requests)
    config = SchedulerConfig(
        max_num_requests=rng.choice([1, 3, 20]),
        max_num_seqs=min(max_sequence_count + rng.choice([0, 5, 40]), token_count),
        max_num_batched_tokens=token_count,
        max_num_encoder_tokens=max(token_count, *(len(request.encoder_token_ids) for request in requests)),
        num_kv_blocks=min_blocks + rng.choice([0, 0, 5, 200]),
        max_model_len=max(request.max_length for request in requests),
        max_num_draft_tokens=rng.choice([0, 2, 40]),
        step_overhead=rng.choice([5, 1000]),
    )
    expected = [generate_unbatched(request) for request in requests]
    assert run_engine(requests, config, rng.randint(1, 4))[0] == expected
    async_config = replace(config, max_num_draft_tokens=rng.choice([0, 0, 1]))
    assert run_engine(requests, async_config, rng.choice([1, 1, 2, 3]), True, rng.random() < 0.6)[0] == expected


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(RANDOM_SEEDS)
def test_pooling_returns_each_position_once(seed):
    rng = random.Random(seed)
    architecture = rng.choice(["decoder", "encoder", "encoder_decoder"])
    common_prefix = [rng.randrange(9) for _ in range(60)]
    requests = []
    for request_id in range(rng.randint(1, 14)):
        prompt = common_prefix[: rng.choice([0, 33, 60])] + [rng.randrange(9) for _ in range(rng.randint(1, 30))]
        first_position = rng.randrange(len(prompt))
        positions = rng.choice([[first_position], range(first_position, len(prompt)), range(0, len(prompt), 7)])
        encoder_input = common_prefix[request_id : 2 * request_id + 1] if architecture == "encoder_decoder" else []
        requests.append(Request(request_id, encoder_input, prompt, pooling_params=PoolingParams("forward", positions)))
    is_bidirectional = architecture == "encoder"
    min_rows = max(request.max_logits_rows for request in requests) if is_bidirectional else 0
    config = SchedulerConfig(
        max_num_requests=rng.choice([1, 3, 20]),
        max_num_seqs=min_rows + rng.choice([1, 5, 100]),
        max_num_batched_tokens=(90 if is_bidirectional else 0) + rng.choice([1, 20, 200]),
        max_num_encoder_tokens=30,
        num_kv_blocks=max(request.count_kv_blocks(1) for request in requests) + rng.choice([0, 5, 200]),
        max_model_len=90,
        is_bidirectional=is_bidirectional,
    )
    outputs, _ = run_engine(requests, config, rng.randint(1, 4), async_scheduling=rng.random() < 0.5)
    for request, output in zip(requests, outputs, strict=True):
        prefixes = [request.prompt_token_ids[: position + 1] for position in request.pooling_params.positions]
        assert output.pooling_output.tolist() == [hash_context(request.encoder_token_ids, ids) for ids in prefixes]


@pytest.mark.parametrize("microbatch_count", [1, 3])
def test_shared_prefix_is_computed_once(microbatch_count):
    requests = [Request(index, [], [*range(160), 200 + index]) for index in range(10)]
    _, batches = run_engine(requests, SchedulerConfig(16, 16, 64, 0, 200, 200), microbatch_count)
    assert count_decoder_tokens(batches) == 160 + 10


def test_prefix_cache_stays_correct_when_its_entries_are_evicted():
    rng = random.Random(0)
    prompts = [[rng.randrange(9) for _ in range(40)] for _ in range(600)]
    requests = [Request(index, [], rng.choice(prompts[: index + 1]), 2) for index in range(len(prompts))]
    outputs, _ = run_engine(requests, SchedulerConfig(4, 4, 200, 0, 12, 42))
    assert outputs == [generate_unbatched(request) for request in requests]


def test_admission_waits_for_cross_attention_blocks():
    """Samples that outgrow the estimate from short outputs take the blocks that admission counted on."""
    short_requests = [Request(index, [2] * 64, [0], 1 + index // 16 * (index % 3)) for index in range(56)]
    params = SamplingParams(do_sample=True, num_return_sequences=8)
    long_requests = [Request(100 + index, [2] * 64, [0], 20, 0, params) for index in range(2)]
    requests = [*short_requests[:16], *long_requests, *short_requests[16:]]
    expected = [generate_unbatched(request) for request in short_requests + long_requests]
    for block_count in range(40, 50):
        assert run_engine(requests, SchedulerConfig(32, 32, 64, 64, block_count, 200))[0] == expected


def test_decode_steps_report_shared_prefixes():
    params = SamplingParams(do_sample=True, num_return_sequences=2)
    requests = [Request(index, [], [*range(70), *[index] * 40], 3, 0, params) for index in range(2)]
    _, batches = run_engine(requests, SchedulerConfig(4, 4, 256, 0, 50, 200))
    assert batches[-1].decoder.attention_metadata.shared_prefix_lens.tolist() == [0, 96, 64, 96]


def test_drafts_save_steps_and_stop_when_rejected():
    config = SchedulerConfig(1, 1, 64, 0, 200, 2000, max_num_draft_tokens=8, step_overhead=10)
    assert len(run_engine([Request(0, [], [1, 2, 3], 600)], config)[1]) < 450
    # The first generated token selects a draft from the prompt, and no output has that token.
    prompt = [token for first in range(VOCAB_SIZE) for token in (first, 90, 91)]
    requests = [Request(index, [], [100 + index, *prompt], 3) for index in range(300)]
    draft_count = count_decoder_tokens(run_engine(requests, config)[1]) - len(requests) * (len(prompt) + 3)
    assert 0 < draft_count < 100


@pytest.mark.parametrize("params", [SamplingParams(), SamplingParams(do_sample=True, repetition_penalty=1.2)])
def test_async_scheduling_submits_placeholders(params):
    requests = [Request(index, [], [7, 8, 9], 5, 0, params) for index in range(2)]
    _, batches = run_engine(requests, SchedulerConfig(4, 4, 64, 0, 20, 200), async_scheduling=True)
    assert [batch.decoder.token_ids.tolist() for batch in batches[1:]] == [[~0, ~1]] * 4


def test_requests_are_ordered_by_prefix_then_by_output_length():
    prefixes = {"a": [1] * 64, "b": [2] * 64, "ac": [1] * 64 + [3] * 64, "": []}
    cases = [("a", 5), ("b", 7), ("ac", 9), ("", 8), ("b", 1), ("ac", 2), ("", 3)]
    requests = [Request(index, [], [*prefixes[name], index], length) for index, (name, length) in enumerate(cases)]
    assert [request.request_id for request in order_requests(requests)] == [2, 5, 0, 3, 1, 4, 6]
