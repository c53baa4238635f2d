"""Runs the part of a model that one rank holds: its layers, with the embeddings if first and the sampler if last."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from orchestrator.forward_batch import (
    MAX_CAPTURE_TOKENS,
    AttentionMetadata,
    ForwardBatch,
    SamplingMetadata,
    StackInputs,
)
from orchestrator.kernels.interface import PreparedInputs
from orchestrator.model import sharding
from orchestrator.model.buffer_shapes import get_activation_shapes, get_logits_shape
from orchestrator.model.lm_head import OutputHead
from orchestrator.model.loader.weight_loader import WeightLoader
from orchestrator.model.position_encoding import compute_cos_sin
from orchestrator.model.sampler import SampledTokens, Sampler
from orchestrator.model.spec import Spec
from orchestrator.model.transformer_layer import ForwardContext, TensorGroup
from orchestrator.model.transformer_stack import TransformerStack
from orchestrator.plan import SchedulerConfig, Shard, TensorParallelRank


class ModelRunner:
    def __init__(
        self,
        spec: Spec,
        shard: Shard,
        config: SchedulerConfig,
        loader: WeightLoader,
        kv_cache_dtype: torch.dtype,
        tensor_group: TensorGroup | None,
    ) -> None:
        self.spec = spec
        self.shard = shard
        self.kernels = loader.kernels
        self.tensor_group = tensor_group
        self._frequencies = torch.tensor(spec.rotary.frequencies if spec.rotary else (), device=self.kernels.device)
        self._previous_token_ids = torch.empty(0)  # [logits rows, candidates]: what the last step sampled
        vocab_specs = sharding.get_vocab_linears(spec, shard.tensor_rank, shard.is_first_stage, shard.is_last_stage)
        vocab_linears = {
            module: loader.load_embedding(
                linear,
                is_offloaded=module in shard.offloaded_modules,
                prunes_argmax=shard.has_pruned_argmax_head and module == spec.output_module,
            )
            for module, linear in vocab_specs.items()
        }
        self.stacks = [
            TransformerStack(spec, stack_index, shard, config, loader, kv_cache_dtype, vocab_linears, tensor_group)
            for stack_index in range(len(spec.stacks))
        ]
        self._buffers: list[Tensor] = []
        self._allocate_activations(config)
        self._logits = None
        if shard.is_last_stage:
            self._head = OutputHead(spec, shard.tensor_rank, loader, vocab_linears, tensor_group)
            rank_count = shard.tensor_rank.size
            tensor_ranks = [TensorParallelRank(rank, rank_count) for rank in range(rank_count)]
            vocab_ranges = [sharding.get_shard_range(spec.vocabulary, tensor_rank) for tensor_rank in tensor_ranks]
            self._sampler = Sampler(self.kernels, tensor_group, vocab_ranges)
            if self._head.projection and not self._head.tensor_group:
                self._logits = self._allocate_buffer(get_logits_shape(spec, config), torch.float32)

    def _allocate_activations(self, config: SchedulerConfig) -> None:
        shapes = get_activation_shapes(self.spec, self.shard.tensor_rank, config)
        activation_dtype = self.kernels.activation_dtype
        # An offloaded layer writes its output in parts, which cannot share a token's float8 scale.
        gemm_input_dtype = activation_dtype if self.shard.offloaded_modules else self.kernels.gemm_input_dtype
        needs_wide_range = self.spec.wide_inner and gemm_input_dtype == torch.float16
        self._decoder_states = self._allocate_buffer(shapes.decoder_states, torch.float32)
        self._encoder_states = self._allocate_buffer(shapes.encoder_states, torch.float32)
        self._encoder_output = self._allocate_buffer(shapes.encoder_output, torch.float32)
        self._normalized_states = self._allocate_buffer(shapes.normalized_states, gemm_input_dtype)
        kv_cache_dtype = self.stacks[-1].kv_cache.dtype
        qkv_dtype = kv_cache_dtype if kv_cache_dtype.itemsize == activation_dtype.itemsize else activation_dtype
        self._qkv = self._allocate_buffer(shapes.qkv, qkv_dtype)
        self._attention_output = self._allocate_buffer(shapes.attention_output, activation_dtype)
        intermediate_dtype = torch.bfloat16 if needs_wide_range else gemm_input_dtype
        self._mlp_intermediate = self._allocate_buffer(shapes.mlp_intermediate, intermediate_dtype)
        self._head_input = self._normalized_states
        if gemm_input_dtype != activation_dtype and self.shard.is_last_stage:
            self._head_input = self._allocate_buffer(shapes.normalized_states, activation_dtype)

    def _allocate_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self._buffers.append(self.kernels.allocate_tensor(shape, dtype))
        return self._buffers[-1]

    def prefault_memory(self, block_count: int) -> None:
        """Make the buffers, and the first `block_count` blocks of the KV cache, resident in host memory."""
        *encoder_caches, decoder_cache = (stack.kv_cache for stack in self.stacks)
        for tensor in (*self._buffers, *encoder_caches, decoder_cache[:block_count]):
            tensor.zero_()

    def get_intermediate_tensors(self, batch: ForwardBatch, for_first_stage: bool) -> list[Tensor]:
        """Return the buffers that are sent with `batch`: to the first stage, or from one stage to the next."""
        tensors = [self._encoder_output[: len(batch.cross_slot_mapping)]]
        if batch.encoder and not for_first_stage:
            tensors.append(self._encoder_states[: len(batch.encoder.token_ids)])
        if batch.decoder and not for_first_stage:
            tensors.append(self._decoder_states[: len(batch.decoder.token_ids)])
        return tensors

    def execute_batch(self, batch: ForwardBatch) -> Tensor | SampledTokens | None:
        """Run this stage. The last one returns the sampled tokens, or a prefill-only task's [rows, outputs]."""
        decoder = self.stacks[-1]
        if batch.blocks_to_copy is not None:
            self.kernels.copy_blocks(decoder.kv_cache, batch.blocks_to_copy)
        encoded_count = len(batch.cross_slot_mapping)
        if encoded_count:
            slot_mapping = self.kernels.prepare_slot_mapping(batch.cross_slot_mapping)
            for layer in decoder.layers:
                layer.write_cross_kv_cache(
                    self._encoder_output[:encoded_count], slot_mapping, self._qkv[:encoded_count]
                )
        if batch.encoder:
            encoder = self.stacks[0]
            hidden_states = self._run_stack(encoder, batch.encoder, None, self._encoder_states, None, False)[0]
            if self.shard.is_last_stage:
                encoder.apply_final_norm(hidden_states, self._encoder_output[: hidden_states.shape[0]])
        return self._run_decoder(batch, batch.decoder) if batch.decoder else None

    def _run_decoder(self, batch: ForwardBatch, inputs: StackInputs) -> Tensor | SampledTokens | None:
        decoder = self.stacks[-1]
        metadata = inputs.attention_metadata
        if not decoder.supports_shared_prefixes and metadata.shared_prefix_lens.any():
            no_prefixes = np.zeros_like(metadata.shared_prefix_lens)
            inputs = inputs._replace(attention_metadata=metadata._replace(shared_prefix_lens=no_prefixes))
        output_indices = None
        if self.shard.is_last_stage and len(batch.logits_indices) < len(inputs.token_ids):
            output_indices = self.kernels.copy_to_device(batch.logits_indices)
        hidden_states, token_ids = self._run_stack(
            decoder,
            inputs,
            batch.cross_attention_metadata,
            self._decoder_states,
            output_indices,
            batch.has_placeholders,
        )
        if not (self.shard.is_last_stage and len(batch.logits_indices)):
            return None

        states = self._head_input[: hidden_states.shape[0]]
        decoder.apply_final_norm(hidden_states, states)
        states = self._head.transform_states(states, self._decoder_states)
        if batch.sampling_metadata is None:
            return self._compute_outputs(states)
        last_token_ids = None
        if batch.sampling_metadata.processors:
            last_token_ids = token_ids if output_indices is None else token_ids[output_indices]
        sampled = self._sample_tokens(states, batch.sampling_metadata, last_token_ids)
        self._previous_token_ids = sampled.token_ids
        return sampled

    def _compute_outputs(self, states: Tensor) -> Tensor:
        head = self._head
        if head.projection is None:
            return states.float()
        logits = head.get_logits_buffer(states.shape[0], self._logits)
        head.compute_logits(states, logits)
        if head.tensor_group:
            head.tensor_group.gather_logits(head.column_range)
        return logits

    def _sample_tokens(
        self, states: Tensor, metadata: SamplingMetadata, last_token_ids: Tensor | None
    ) -> SampledTokens:
        logits = self._head.get_logits_buffer(states.shape[0], self._logits)
        argmax = self._head.compute_argmax(states) if metadata.needs_only_argmax else None
        if argmax:
            return self._sampler.merge_argmax(argmax)
        self._head.compute_logits(states, logits)
        return self._sampler.sample_tokens(logits, metadata, last_token_ids)

    def _run_stack(
        self,
        stack: TransformerStack,
        inputs: StackInputs,
        cross_metadata: AttentionMetadata | None,
        states_buffer: Tensor,
        output_indices: Tensor | None,
        has_placeholders: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the hidden states of all tokens, or of `output_indices`, and the ids of all tokens."""
        prepared = self.kernels.prepare_inputs(inputs, cross_metadata, stack.attention_config, stack.kv_cache)
        if has_placeholders:
            self._resolve_placeholders(prepared.token_ids)
        return self._run_layers(stack, prepared, states_buffer, output_indices), prepared.token_ids

    def _resolve_placeholders(self, token_ids: Tensor) -> None:
        sampled = self._previous_token_ids[:, 0].index_select(0, token_ids.bitwise_not().clamp_(min=0))
        torch.where(token_ids < 0, sampled.clamp_(min=0), token_ids, out=token_ids)

    def _run_layers(
        self, stack: TransformerStack, inputs: PreparedInputs, states_buffer: Tensor, output_indices: Tensor | None
    ) -> Tensor:
        """With `output_indices`, the other tokens skip the last layer's MLP."""
        token_count = inputs.token_ids.shape[0]
        rotary = self.spec.rotary
        context = ForwardContext(
            inputs,
            stack.causal,
            cos_sin=compute_cos_sin(self._frequencies, rotary.gain, inputs.positions) if rotary else None,
            position_bias=stack.position_bias,
            hidden_states=states_buffer[:token_count],
            normalized_states=self._normalized_states[:token_count],
            qkv=self._qkv[:token_count],
            attention_output=self._attention_output[:token_count],
            mlp_intermediate=self._mlp_intermediate[:token_count],
        )
        if stack.embedding:
            stack.embedding(inputs, context.hidden_states)
        full_layers = stack.layers if output_indices is None else stack.layers[:-1]

        def run_full_layers() -> None:
            for layer in full_layers:
                layer(context)

        if token_count <= MAX_CAPTURE_TOKENS and self.tensor_group is None and not self.shard.offloaded_modules:
            cross_metadata = inputs.cross_attention_metadata or ()
            variables = (inputs.slot_mapping, context.cos_sin, *inputs.attention_metadata, *cross_metadata)
            self.kernels.capture_or_replay((id(stack), token_count, len(full_layers)), variables, run_full_layers)
        else:
            run_full_layers()
        if output_indices is None:
            return context.hidden_states
        if stack.layers:
            context = stack.layers[-1](context, output_indices)
        return context.select_tokens(output_indices).hidden_states
