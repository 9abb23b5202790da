"""The ``torchquilt`` command: inspect an artifact, list plugins, check an installation."""

import argparse
import dataclasses
import json
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from torchquilt import artifact, doctor
from torchquilt.errors import QuiltError, QuiltWarning
from torchquilt.plugins import registry
from torchquilt.version import __version__
from torchquilt.views.document import Facts, Page, Section
from torchquilt.views.saved import Saved
from torchquilt.views.schema import checked
from torchquilt.views.wording import counted, printable


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, or 1 if it failed or found a fault."""
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 2
    if args.verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("torchquilt").setLevel(logging.DEBUG)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (QuiltError, OSError) as error:
        print(f"torchquilt: {printable(error)}", file=sys.stderr)
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchquilt")
    parser.add_argument("--version", action="version", version=f"torchquilt {__version__}")
    parser.add_argument("-v", "--verbose", action="store_true", help="log to standard error")
    commands = parser.add_subparsers(dest="command")
    for name, run in (("inspect", _inspect), ("plugins", _plugins), ("doctor", _doctor)):
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        formats = command.add_mutually_exclusive_group()
        formats.add_argument("--json", action="store_true", help="print JSON")
        if name == "inspect":
            command.add_argument("path", type=Path, help="a file written by Compiled.save")
            formats.add_argument("--html", action="store_true", help="print a complete page")
    return parser


def _inspect(args: argparse.Namespace) -> int:
    """Show what a saved model holds, without running anything from it."""
    path = args.path
    saved = Saved(path.name, artifact.read_manifest(path), checked(artifact.read_report(path)))
    if args.json:
        print(json.dumps(dataclasses.asdict(saved), indent=2))
    elif args.html:
        # As ASCII, the page is the UTF-8 that it claims to be, whatever the shell's encoding.
        print(saved.page().standalone().encode("ascii", "xmlcharrefreplace").decode())
    else:
        _print(saved.page().text())
    return 0


def _plugins(args: argparse.Namespace) -> int:
    """List the installed plugins, what each offers, and why any failed to load."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QuiltWarning)  # the list says the same
        plugins = [dataclasses.asdict(plugin) for plugin in registry.installed()]
    if args.json:
        print(json.dumps(plugins, indent=2))
        return 0
    sections = [
        Section(
            f"{plugin['name']} {plugin['version']}".strip(),
            [
                Facts(
                    [("origin", plugin["origin"])]
                    + [(key, ", ".join(plugin[key])) for key in ("passes", "drivers", "hooks")]
                    + [("failed to load", plugin["error"])]
                )
            ],
        )
        for plugin in plugins
    ]
    _print(Page(counted(len(plugins), "plugin"), sections).text())
    return 0


def _doctor(args: argparse.Namespace) -> int:
    """Check versions, the C++ compiler, the GPU, and that capture and replay work here."""
    checks = []
    for check in doctor.checks():
        checks.append(check)
        if not args.json:
            _print(f"{check.status:<8} {check.name:<14} {printable(check.detail)}")
    if args.json:
        print(json.dumps([dataclasses.asdict(check) for check in checks], indent=2))
    return int(any(check.status == "failed" for check in checks))


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
