"""`harness configs`: access to the shipped configs without a checkout."""

from pathlib import Path

import click

from harness import (
    ROOT,
    HarnessError,
    format_table,
    is_stream,
    make_unknown_name_error,
    plugin,
    print_result,
    write_bytes,
)


def _read_description(path: Path) -> str:
    first_line, _, _ = path.read_text().partition("\n")
    return first_line.lstrip("# ")


@plugin("command")
@click.command("configs")
@click.argument("name", required=False)
@click.argument("destination", default=".", type=click.Path(path_type=Path, allow_dash=True))
def copy_config(name: str | None, destination: Path) -> None:
    """List the shipped configs, or copy one to a file or directory."""
    shipped_paths = {path.stem: path for path in sorted((ROOT / "configs").glob("*.toml"))}
    if name is None:
        rows = [[stem, _read_description(path)] for stem, path in shipped_paths.items()]
        print_result(format_table(["config", "description"], rows))
        return
    source = shipped_paths.get(name.removesuffix(".toml"))
    if source is None:
        raise make_unknown_name_error("config", name, shipped_paths)
    if is_stream(destination):
        write_bytes(destination, source.read_bytes())
        return
    target = destination if destination.suffix == ".toml" else destination / source.name
    if target.exists():
        raise HarnessError(f"{target} already exists")
    write_bytes(target, source.read_bytes())
    print_result(str(target))
