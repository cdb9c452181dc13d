"""The command line: `maxmoe NAME CONFIG [key=value ...]`, which `python -m maxmoe.NAME` also reaches."""

import argparse
import gc
import importlib
import io
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from maxmoe.io import faults, stopping
from maxmoe.io.errors import InputError, RunError
from maxmoe.parallel.process import allocator


class Command(NamedTuple):
    """A subcommand: the function that takes its config and returns its exit code, and its line of help."""

    module: str
    function: str
    summary: str
    opens_run: bool = False  # Whether it reads the run's folder.


COMMANDS = {
    "train": Command("maxmoe.commands.train", "train", "Train, evaluate and checkpoint. Run it again to resume.", True),
    "train_compile": Command(
        "maxmoe.commands.train_compile", "train_compile", "Compile the train step for compile_topology, with no TPU."
    ),
    "plan": Command(
        "maxmoe.commands.plan", "plan", "Estimate memory and traffic on compile_topology, and rank layouts."
    ),
    "check": Command(
        "maxmoe.commands.check", "check", "Compare each kernel with a reference on this host's devices, and time it."
    ),
    "evaluate": Command(
        "maxmoe.commands.evaluate", "evaluate", "Score weights on held-out sets and on benchmark tasks.", True
    ),
    "decode": Command("maxmoe.commands.decode", "decode", "Generate text from prompt or prompts_file, or chat.", True),
    "serve": Command("maxmoe.commands.serve", "serve", "Answer OpenAI's clients on serve_port.", True),
    "export": Command("maxmoe.commands.export", "export", "Write a Hugging Face folder, or a GGUF file.", True),
    "prune": Command("maxmoe.commands.prune", "prune", "Export the model with fewer experts.", True),
    "submit": Command("maxmoe.commands.submit", "submit", "Start a job through XPK, a JobSet or local processes."),
}

# Imports and tracing make millions of objects that live on, and Python's default would scan them again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_RANK_VARIABLES = ("JAX_PROCESS_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "TPU_WORKER_ID")

_EPILOG = """\
Keys rank from lowest to highest: base.yml, the preset named by model_name, CONFIG,
M_<KEY> environment variables, the command line. base.yml lists and explains them all.

Exit codes: 0 done; 2 a restart cannot help, as with a bad config; 143, 130 or 129 stopped
by SIGTERM, Ctrl-C or a hang-up; 1 anything else, which a restart may mend."""


class _StdoutHandler(logging.Handler):
    """A log handler that looks `sys.stdout` up for each line, so that a progress bar can keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(f"{'Warning: ' if record.levelno >= logging.WARNING else ''}{record.getMessage()}", flush=True)
        except OSError:  # The reader has gone, as `tee` does on Ctrl-C. The run stops too, but saves first.
            _discard_output()
            signal.raise_signal(signal.SIGTERM)


def _discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Reports a usage error without the value of any key=value that it quotes, which may be a secret."""
        super().error(re.sub(r"(?<=')([\w.-]+=)[^']*", r"\1...", message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="maxmoe", description="A JAX trainer for Mixture-of-Experts language models.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            epilog=_EPILOG,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.add_argument(
            "config", metavar="CONFIG", help="your YAML file, or quickstart.yml or smoke.yml; base.yml if left out"
        )
        subparser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as steps=100")
    return parser


def run(argv: Sequence[str] | None = None) -> int:
    """Runs a command in this process, and returns its exit code."""
    from maxmoe.commands.loading.arguments import hide_secrets, split_config
    from maxmoe.commands.loading.loader import config_from_arguments

    arguments, unknown = _parser().parse_known_args(hide_secrets(sys.argv[1:] if argv is None else argv))
    if unknown:  # Without its value, which may be a secret.
        _parser().error(f"{unknown[0].partition('=')[0]}: write a key as key=value, with no dashes, after CONFIG.")
    logger = logging.getLogger("maxmoe")
    handler = _StdoutHandler()
    # Only the first host prints. Until JAX has started, only the environment can tell which that is.
    rank = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0")
    logger.setLevel(logging.INFO if rank == "0" else logging.ERROR)
    logger.addHandler(handler)
    logger.propagate = False
    has_large_steps = arguments.command in ("train", "evaluate")
    if has_large_steps and not allocator.may_have_accelerator():  # Loading the config may start a thread.
        allocator.keep_freed_memory()
    try:
        with stopping.handling_signals():
            faults.reset()
            command = COMMANDS[arguments.command]
            path, overrides = split_config([arguments.config, *arguments.overrides])
            config = config_from_arguments(path, overrides, command.opens_run, arguments.command == "evaluate")
            from maxmoe.parallel.process import runtime  # It imports JAX, for which a refused config need not wait.

            if has_large_steps and runtime.keeps_to_cpu(config.run):
                allocator.keep_freed_memory()
            return getattr(importlib.import_module(command.module), command.function)(config)
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # The reader of our output has gone, as `head` does.
        _discard_output()
        return 1
    except Exception as error:  # A library has read or written something by itself, and the same rule holds for that.
        if (fault := faults.classify(error)) is None:
            raise
        name = getattr(error, "filename", None)
        print(f"Error: {f'{name}: ' if name else ''}{faults.describe(error)}.", file=sys.stderr)
        return 1 if fault is faults.Fault.PASSING else 2
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def _open_closed_streams() -> None:
    """Opens the null device for a stream that was closed, as by `>&-`. Otherwise some file would take its place."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = sys.stderr or open(2, "w", closefd=False)  # noqa: SIM115


def _unless_late_write(unraisable: Any) -> None:
    """Prints an unraisable exception, but not those of a failed save's writes that outlive Orbax's event loop."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Sets the process up, runs a command, and exits with its code."""
    _open_closed_streams()
    if "OMPI_COMM_WORLD_RANK" in os.environ:  # Its ranks get a terminal even where the output goes to a log file.
        os.environ["TERM"] = "dumb"  # So each step gets a line, and no progress bar.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path that the locale cannot spell must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.unraisablehook = _unless_late_write
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        code = run(argv)
    except Exception:
        traceback.print_exc()
        code = 1
    try:
        sys.stdout.flush()
    except OSError as error:  # At exit Python would print a traceback of its own for this.
        _discard_output()
        print(f"Error: Cannot write the output: {error.strerror}.", file=sys.stderr)
        code = code or 1
    jax = sys.modules.get("jax")
    if code in (1, 2) and jax and jax.distributed.is_initialized():
        # At a normal exit JAX waits for the other hosts, which may themselves be waiting for this one.
        from maxmoe.parallel.process import hosts

        sys.stderr.flush()
        hosts.leave_after_failure()
        os._exit(code)
    stopping.limit_shutdown(code)
    sys.exit(code)
