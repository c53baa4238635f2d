"""Under a launcher, each host reads its own copy of the model files, and the copies must be identical."""

from __future__ import annotations

from typing import Any

from orchestrator.config.schema import JobConfig
from orchestrator.errors import JobError
from orchestrator.executor.messages import InitWorker, LoadModel, MachineInfo, StartWorkers
from orchestrator.plan import Plan
from orchestrator.processing.model_resolver import ResolvedModel
from orchestrator.strategies import Auto
from orchestrator.utils.differences import describe_differences

# Only rank 0 tokenizes, so the other hosts need no tokenizer files.
_DRIVER_ONLY_KEYS = ("tokenizer", "additional tokenizer files")


class RemoteModelFiles:
    """The model as resolved by a rank agent, from the files on its own host."""

    def __init__(self, message: InitWorker) -> None:
        engine_section = message.config["engine"] | {"name": message.fork_server_config.engine}
        self._config = JobConfig.model_validate(message.config | {"engine": engine_section})
        self._model = ResolvedModel(self._config, Auto())
        self._model.resolve_engine()  # imports transformers while the fork server imports torch

    def get_digests(self) -> dict[str, str]:
        return {} if self._config.mode == "plan" else _get_model_digests(self._model)

    def build_start_message(self, message: LoadModel) -> StartWorkers:
        return build_start_message(self._config, self._model, message.plan)._replace(rendezvous=message.rendezvous)

    def close(self) -> None:
        self._model.close()


def dump_config_for_agents(config: JobConfig) -> dict[str, Any]:
    """Dump `config` without the sections that only the driver reads."""
    driver_only_fields: Any = {"input": True, "output": True, "metric": True, "model": {"samples"}}
    return config.model_dump(by_alias=True, exclude=driver_only_fields)


def build_start_message(config: JobConfig, model: ResolvedModel, plan: Plan) -> StartWorkers:
    external_config = None if model.engine == "native" else model.build_load_config(model.engine)
    temporary_directory = (
        model.build_load_config("transformers").model_directory if config.model.init == "random" else None
    )
    return StartWorkers(plan, model.spec, model.checkpoint, external_config, temporary_directory=temporary_directory)


def check_remote_model_files(model: ResolvedModel, machines: list[MachineInfo]) -> None:
    """Raise JobError if any rank's model files differ from those of `model`, which are rank 0's."""
    expected_digests = _get_model_digests(model)
    for rank, machine in enumerate(machines[1:], start=1):
        differences = describe_differences(
            machine.model_digests or {}, expected_digests, "{key} ({first}, against {second})"
        )
        if differences:
            raise JobError(
                f"rank {rank}'s copy of {model.files.name} differs from rank 0's in {', '.join(differences)}; "
                "copy the same files to every host, or pin model.revision"
            )


def _get_model_digests(model: ResolvedModel) -> dict[str, str]:
    return {key: str(value) for key, value in model.get_files_identity().items() if key not in _DRIVER_ONLY_KEYS}
