"""Which files a path means, and which of them belong to the split that is wanted."""

import glob
import logging
import re
from collections.abc import Iterable
from pathlib import Path

from evenstep.lib.errors import UserError, listing
from evenstep.lib.readers.source import Source
from evenstep.lib.readers.text_file import format_suffix
from evenstep.lib.readers.values import image_suffixes
from evenstep.lib.source_code import PACKAGE

logger = logging.getLogger(__name__)

SAMPLES = PACKAGE / "samples"

_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval", "testa"),
    "test": ("test", "testing", "testb"),
}
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|copying|citation)(\..*)?|dataset_infos?\.json|thumbs\.db|desktop\.ini"
    r"|.*\.(py|ipynb|sh|ya?ml|toml|lock|log|zip|bak)",
    re.IGNORECASE,
)
_DOCUMENTS = (".md", ".html", ".pdf")


def local_path(name: str) -> Path:
    return SAMPLES / name.removeprefix("sample:") if name.startswith("sample:") else Path(name).expanduser()


def is_hub_name(name: str) -> bool:
    """Whether this is worth asking the Hub about. A mistyped file name isn't."""
    path = Path(name)
    has_form = bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name))
    is_file_name = re.fullmatch(r"\.([a-z]{1,8}|bz2)", path.suffix.lower())
    return has_form and not is_file_name and not Path(path.parts[0]).exists()


def split_of(name: str) -> str | None:
    """The split that a name such as `dev_matched` or `train-00001.parquet` stands for."""
    words = re.findall("[a-z]+", name.lower())
    return next((split for word in words for split, names in _SPLITS.items() if word in names), None)


def choose_split(names: Iterable[str], source: Source, where: str) -> str:
    names = list(names)
    if source.split in names:
        return str(source.split)
    if source.split:
        wanted = [split for split, spellings in _SPLITS.items() if source.split.lower() in spellings]
    else:
        wanted = ["train"] if source.role == "train" else ["validation", "test"]
    for split in wanted:
        found = [name for name in names if split_of(name) == split]
        if len(found) == 1 or split in found:
            return split if split in found else found[0]
        if found:
            break
    if len(names) == 1 and not source.split and not split_of(names[0]):
        return names[0]
    instead = " To hold rows out instead, give it as --train_data alone." if source.role == "eval" else ""
    raise UserError(
        f"{where} has the split(s) {listing(names)}. Pick one with --{source.role}_split.{instead}"
    )


def entries(folder: Path) -> list[Path]:
    """What a folder holds, in order, without what is hidden or left by other programs."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "_", "~$")))
    except OSError as error:
        raise UserError(f"{folder} can't be read: {error.strerror}.") from None


def split_folder(folder: Path, source: Source) -> Path:
    """The subfolder of the wanted split, where subfolders are splits; otherwise the folder itself."""
    names = [path.name for path in entries(folder) if path.is_dir()]
    splits = [name for name in names if name == source.split or _is_split(folder / name)]
    # Beside `bus` and `car`, `train` is a class.
    if len(splits) > 1 or (splits and (splits == names or source.split in splits)):
        return folder / choose_split(splits, source, str(folder))
    return folder


def _is_split(folder: Path) -> bool:
    """`training_set` is one if it has class folders. Without them, `bullet_train` is a class."""
    if folder.name.lower() in sum(_SPLITS.values(), ()):
        return True
    return bool(split_of(folder.name)) and any(path.is_dir() for path in entries(folder))


def is_saved_dataset(path: Path) -> bool:
    is_one_split = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return is_one_split or (path / "dataset_dict.json").is_file()


def data_files(folder: Path, source: Source) -> list[Path]:
    """Documents beside tables or splits are notes. Beside loose texts, they may be a part of the corpus."""
    files = [path for path in entries(folder) if path.is_file() and not _NOT_DATA.fullmatch(path.name)]
    files = [file for file in files if file.suffix.lower() not in image_suffixes()]
    is_corpus = any(format_suffix(f) == ".txt" for f in files) and not any(split_of(f.name) for f in files)
    return [file for file in files if (is_corpus and source.strict) or file.suffix.lower() not in _DOCUMENTS]


def files_named(name: str) -> list[Path]:
    """The file or folder of that name, or else what it matches as a glob."""
    if (path := local_path(name)).exists():
        return [path]
    return sorted(Path(match) for match in glob.glob(str(path), recursive=True))  # noqa: PTH207 (may be absolute)


def without_evaluation(files: list[Path], source: Source) -> list[Path]:
    if not (theirs := set(map(Path, source.without))):
        return files
    places = zip(files, map(Path.resolve, files))
    kept = [file for file, place in places if theirs.isdisjoint([place, *place.parents])]
    if files and not kept:
        raise UserError(f"{source.path} has no file that --eval_data doesn't name too. Give it others.")
    if len(kept) < len(files):
        logger.info(f"{source.path}: not training on the {len(files) - len(kept):,} file(s) of --eval_data.")
    return kept


def find_files(name: str, source: Source) -> list[Path]:
    path = local_path(name)
    if path.is_file():
        return [path]
    if path.is_dir():
        folder = split_folder(path, source)
        files = data_files(folder, source)
        if not files and (folder / "data").is_dir():  # where a data set's repository keeps them
            files = data_files(folder / "data", source)
        if not files:
            raise UserError(f"{folder} holds no data files. For files in its subfolders, use a glob.")
        files = _of_one_split(without_evaluation(files, source), source, name, is_glob=False)
        suffixes = sorted({suffix for file in files if not (suffix := format_suffix(file))[1:].isdecimal()})
        if len(suffixes) > 1:
            raise UserError(
                f"{folder} mixes {listing(suffixes)} files. Name one file, or a glob of one kind."
            )
        return files
    if path.exists():
        raise UserError(f"{name} is a pipe or a device, which can't be read twice. Save it as a file.")
    if files := [file for file in files_named(name) if file.is_file()]:
        return _of_one_split(without_evaluation(files, source), source, name, is_glob=True)
    if re.search(r"[*?]", name):
        raise UserError(f"No file matches {name}.")
    folder = path.parent
    nearby = f" {folder} holds {listing(p.name for p in entries(folder))}." if folder.is_dir() else ""
    raise UserError(f"There is no file or folder {name}.{nearby}")


def _of_one_split(files: list[Path], source: Source, name: str, is_glob: bool) -> list[Path]:
    in_one_folder = len({file.parent for file in files}) == 1
    splits = {f: split_of(f.name) or (None if in_one_folder else split_of(f.parent.name)) for f in files}
    found = set(splits.values())
    if found == {None} and not source.split or (is_glob and len(found - {None}) <= 1):
        return files
    pattern = rf"(?<![a-z]){re.escape(source.split or '')}(?![a-z])"
    chosen = [file for file in files if source.split and re.search(pattern, file.name, re.IGNORECASE)]
    if not chosen and found == {None}:
        return files
    if not chosen:
        split = choose_split(sorted(filter(None, found)), source, name)
        chosen = [file for file in files if splits[file] == split]
    if len(chosen) < len(files):
        names = listing((file.name for file in chosen), most=3)
        logger.info(f"{name}: reading {names}, of {len(files)} files.")
    return chosen
