"""Minari's ids: where a dataset is kept on this machine, and fetching one that is not."""

import logging
import os
import re
from pathlib import Path

from minari.dataset.minari_dataset import parse_dataset_id
from minari.namespace import NAMESPACE_METADATA_FILENAME, namespace_hierarchy
from minari.storage.remotes import DEFAULT_REMOTE, get_cloud_storage

from uwcql.protos.errors import UwcqlError, first_line
from uwcql.support.atomic_files import staged
from uwcql.support.out_of_memory import raise_if_out_of_memory
from uwcql.trainer.data.readers.minari_folder import DATASET_ID, data_folder

logger = logging.getLogger(__name__)

# The folder for other remotes' datasets. It is hidden, so that Minari's own lists pass over it.
OTHER_REMOTES = ".remotes"


def root_folder() -> Path:
    """The folder of Minari's datasets. Unlike Minari's own function, this does not create it."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari/datasets"))


def local_folder(source: str) -> Path:
    """Where the dataset with this id is kept, or would be.

    Two remotes may use one id for different data, so only the usual remote's datasets lie directly under the root.
    """
    remote, dataset_id = _split(source)
    if remote == _usual_remote():
        return root_folder() / dataset_id
    return root_folder().joinpath(OTHER_REMOTES, *remote.split("://"), dataset_id)


def id_of(folder: Path) -> str:
    """The id for a dataset that is written to `folder`.

    Below Minari's root it is the path from there, since Minari lists no other. Elsewhere it is made from the folder's
    name.
    """
    if below := _below_root(folder):
        if DATASET_ID.fullmatch(below):
            return below
        logger.warning("Minari cannot list %s, since that is not an id like team/name-v0.", below)
    name = re.sub(r"\W", "-", folder.resolve().name)
    return name if DATASET_ID.fullmatch(name) else f"{name}-v0"


def register_namespaces(folder: Path) -> None:
    """Give each folder between the root and a dataset the metadata file that makes it a namespace for Minari."""
    if DATASET_ID.fullmatch(dataset_id := _below_root(folder)):
        for namespace in namespace_hierarchy(parse_dataset_id(dataset_id)[0]):
            if not (file := root_folder() / namespace / NAMESPACE_METADATA_FILENAME).exists():
                with staged(file) as path:
                    path.write_text("{}")


def download(source: str) -> None:
    logger.info("Downloading %s", source)
    remote, dataset_id = _split(source)
    try:
        # Minari's own function writes in place, so a broken download would later pass for the dataset.
        with staged(local_folder(source)) as destination:
            root = destination.with_name("download")
            get_cloud_storage(remote).download_dataset(dataset_id, root)
            if not data_folder(root / dataset_id):
                raise LookupError(f"the remote has no such dataset; `minari list {remote}` shows what it has")
            (root / dataset_id).rename(destination)
    except Exception as error:  # Minari passes on whatever its remote's library raises
        raise_if_out_of_memory(error)
        raise UwcqlError(
            f"{source} is not a file, a folder or a local Minari dataset, and downloading it failed: "
            f"{first_line(error)}"
        ) from error
    register_namespaces(local_folder(source))


def _split(source: str) -> tuple[str, str]:
    """Split a source into its remote, by default the usual one, and the id on that remote."""
    remote = match["remote"] if (match := DATASET_ID.fullmatch(source)) else None
    return (remote, source.removeprefix(f"{remote}/")) if remote else (_usual_remote(), source)


def _usual_remote() -> str:
    return os.environ.get("MINARI_REMOTE", DEFAULT_REMOTE)


def _below_root(folder: Path) -> str:
    """The folder's path from Minari's root, or an empty string if it is not below it."""
    folder, root = folder.resolve(), root_folder().resolve()
    return folder.relative_to(root).as_posix() if root in folder.parents else ""
