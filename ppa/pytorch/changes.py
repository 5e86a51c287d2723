"""Detects changes to a pipeline's dataset or code between epochs, and converts the dataset anew."""

import os
import warnings

from ppa.errors import Error, InputError, UnsplittableItemError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.python import Python
from ppa.pipeline.sources import DatasetFiles, PythonSource
from ppa.pytorch.samplers import current_dataset


def current_pipeline(pipeline: Pipeline) -> Pipeline:
    """The pipeline itself, or a new one if its torch dataset has changed since it was made."""
    if not isinstance(pipeline, Pipeline):
        raise InputError(
            f"a pipeline is needed, not {pipeline!r:.80}. Get one from ppa.load or ppa.from_torch."
        )
    if pipeline.origin is None:
        return pipeline
    from ppa.pytorch.from_torch.convert import reconvert_if_changed  # which loads torchvision

    return reconvert_if_changed(pipeline)


def unsplit_pipeline(pipeline: Pipeline, error: Error) -> Pipeline | None:
    """The pipeline with its torch dataset run whole, if splitting that may have caused the error.

    A failed stage counts too, since the dataset may catch what its transform raises.
    """
    is_split = isinstance(pipeline.source, PythonSource | DatasetFiles) and pipeline.stages
    may_be_cause = is_split or isinstance(error, UnsplittableItemError)
    if pipeline.origin is None or not (may_be_cause or pipeline.origin.skips_bad_files):
        return None
    from ppa.pytorch.from_torch.convert import reconvert  # which loads torchvision

    return reconvert(pipeline, split=False)


def warn_unsplit(error: Error) -> None:
    cause = str(error).splitlines()[0].rsplit(". ", 1)[0]
    warnings.warn(f"{cause}. So the dataset runs whole from here on.", stacklevel=3)


class ChangeDetector:
    """Detects changes to a pipeline's dataset, code or environment, which workers would not see."""

    def __init__(self, pipeline: Pipeline, start: int) -> None:
        """`start` is the first stage that runs online."""
        self._pipeline = pipeline
        stages = () if pipeline.origin else pipeline.between(min(start, 0))
        self._calls = [(it, it.current_code()) for it in stages if isinstance(it, Python)]
        self._length = pipeline.origin and len(current_dataset(pipeline.origin))
        self._environment = dict(os.environ) if pipeline.runs_users_code() else None

    def in_length(self) -> bool:
        """Whether its torch dataset has another length. This is quick, where `updated` is not."""
        origin = self._pipeline.origin
        return origin is not None and len(current_dataset(origin)) != self._length

    def updated(self) -> Pipeline | None:
        """The pipeline to open anew, or None if nothing has changed."""
        changed = [stage for stage, code in self._calls if stage.current_code() != code]
        for stage in changed:
            stage.forget("dependencies")
        pipeline = current_pipeline(self._pipeline)
        is_new = pipeline is not self._pipeline or self._environment not in (None, os.environ)
        return pipeline if changed or is_new else None
