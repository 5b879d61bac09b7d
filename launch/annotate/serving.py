"""What the commands that open the page share: serving it, the remembered model, and naming the next commands."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dotseg.core.errors import DotsegError
from dotseg.launch.annotate.project import ProjectStore
from dotseg.launch.annotate.routes import Router
from dotseg.launch.annotate.server import AnnotationServer
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.runs.stored_model import open_model

IMAGE_SETTINGS = ("um_per_px", "default_um_per_px", "channel")  # those that have their own options
MessageCallback = Callable[[str], None]


def serve_page(router: Router, project: ProjectStore, port: int | None, show_message: MessageCallback) -> None:
    """Print the page's address, and serve it until Ctrl-C."""
    with AnnotationServer(router, project, port) as server, suppress(KeyboardInterrupt):
        show_message(f"Open {server.url} and press Ctrl-C here when you are done")
        server.serve_forever()


def format_command(*arguments: object) -> str:
    """Return a dotseg command line that can be pasted into a shell."""
    return shlex.join(["dotseg", *map(str, arguments)])


def format_image_options(config: NucleiConfig) -> list[object]:
    """Return the command-line options that make another command read the images as `config` does."""
    options: list[object] = []
    for key in IMAGE_SETTINGS:
        if value := getattr(config, key):
            options += [f"--{key.replace('_', '-')}", value]
    return options


def get_remembered_model(project: ProjectStore, kind: str) -> Path | None:
    """Return the model of an earlier `--from`, if any, after checking that it still opens as a `kind` model."""
    model_path = project.decode_path(project.state.model)
    try:
        if model_path:
            open_model(model_path, kind)
    except DotsegError as error:
        raise DotsegError(
            f'{error}. An earlier --from chose it; pass another, or remove "model" from {project.path}'
        ) from None
    return model_path
