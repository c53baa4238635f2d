"""Runs the input and output processors in the test process, without ranks or weights."""

from omegaconf import OmegaConf

from orchestrator.config.compose import validate_config
from orchestrator.data.rows import iterate_rows
from orchestrator.engine.request import CompletionOutput, RequestOutput
from orchestrator.processing.input_processor import InputProcessor
from orchestrator.processing.model_resolver import ResolvedModel
from orchestrator.processing.output_processor import OutputProcessor
from orchestrator.strategies import Auto


class Processors:
    def __init__(self, model_name, **config_values):
        config = validate_config(
            OmegaConf.create({"model": {"name": str(model_name)}, "mode": "plan", **config_values})
        )
        self.model = ResolvedModel(config, Auto())
        self.input_processor = InputProcessor(config, self.model, self.model.generation_settings)
        self.output_processor = OutputProcessor(self.model)

    @property
    def tokenizer(self):
        return self.model.tokenizer.hf_tokenizer

    def process_row(self, row):
        (processed_row,) = self.input_processor.process_rows(iterate_rows([row]))
        return processed_row

    def build_request(self, row):
        processed_row = self.process_row(row)
        assert processed_row.error is None, processed_row.error
        return processed_row.request

    def get_prompt_ids(self, row):
        request = self.build_request(row)
        return request.encoder_token_ids or request.prompt_token_ids

    def build_record(self, row, output_token_ids):
        """Return the result of `row` if the model generates `output_token_ids`."""
        processed_row = self.process_row(row)
        output = RequestOutput(processed_row.request.request_id, [CompletionOutput(output_token_ids, "stop", [])])
        return self.output_processor.build_record(processed_row.row, processed_row.request, output)
