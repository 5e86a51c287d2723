"""Where the tar helpers were."""

from tar_files import on_tar as on  # noqa: F401
from tar_files import write_tar  # noqa: F401
