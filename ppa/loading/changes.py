"""Noticing that a pipeline's dataset or code has changed, as it may between two epochs."""

from ppa.errors import InputError
from ppa.loading.sampling import dataset_of
from ppa.spec.pipeline import Origin, Pipeline
from ppa.spec.python import Python


def current(pipeline: Pipeline) -> Pipeline:
    """The pipeline itself, or a new one if its torch dataset has changed since it was made."""
    if not isinstance(pipeline, Pipeline):
        raise InputError(
            f"a pipeline is needed, not {pipeline!r:.80}. Get one from ppa.load or ppa.from_torch."
        )
    if pipeline.origin is None:
        return pipeline
    from ppa.loading.adopt.from_torch import up_to_date  # which loads torchvision

    return up_to_date(pipeline)


def _length(origin: Origin) -> int:
    return len(origin.dataset if origin.loader is None else dataset_of(origin.loader))


class Changes:
    """Watches a pipeline's dataset and code, of which workers have copies that go out of date."""

    def __init__(self, pipeline: Pipeline, start: int) -> None:
        """`start` is the first stage that runs online."""
        self._pipeline = pipeline
        stages = () if pipeline.origin else pipeline.between(min(start, 0))
        self._calls = [(it, it.current_code()) for it in stages if isinstance(it, Python)]
        self._length = pipeline.origin and _length(pipeline.origin)

    def in_length(self) -> bool:
        """Whether its torch dataset has another length. This is quick, where `updated` is not."""
        origin = self._pipeline.origin
        return origin is not None and _length(origin) != self._length

    def updated(self) -> Pipeline | None:
        """The pipeline to open anew, or None if nothing has changed."""
        changed = [stage for stage, code in self._calls if stage.current_code() != code]
        for stage in changed:
            stage.forget("dependencies")
        pipeline = current(self._pipeline)
        return pipeline if changed or pipeline is not self._pipeline else None
