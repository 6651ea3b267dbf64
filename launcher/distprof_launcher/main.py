"""The `distprof` command: wrap an application, or hand a verb to distprof.commands."""

import sys

from distprof.contract import options
from distprof.contract.errors import UserError, message
from distprof_launcher import application, libc
from distprof_launcher.inheritance import Inheritance
from distprof_launcher.preload import FOLDER, Preload
from distprof_launcher.signals import Signals

_LAUNCHERS = ("mpirun", "mpiexec", "srun", "orterun", "prterun", "aprun", "jsrun", "torchrun")


def main(arguments: list[str]) -> int:
    try:
        inheritance, words = Inheritance(arguments), arguments[1:]
        if words[:1] in (["--as-srun"], ["--as-sbatch"]):  # from the scripts in slurm/bin
            import importlib

            module = importlib.import_module(f"distprof_slurm.{words[0].removeprefix('--as-')}")
            return int(module.main(words[1:], inheritance))
        if not _names_a_program(words):
            from distprof import commands

            if "TORCHELASTIC_RUN_ID" not in inheritance.environment or commands.claims(words):
                return commands.main(words)
            words.insert(0, "--")  # torchrun swallows one that follows the program's name
        chosen, command = options.parse(words, inheritance.environment)
        if application.PROFILED in inheritance.environment:
            return application.become(command, inheritance)
        program = command[0].rpartition("/")[2].partition(".")[0]
        if program in _LAUNCHERS or (program, command[1:2]) == ("flux", ["run"]):
            from distprof_launcher.misplaced import advice

            raise UserError(advice(words[: -len(command)], command))
        tracer: tuple[list[str], dict[str, str]] = [], {}
        if chosen.kernels:
            from distprof_launcher import kernels

            tracer = kernels.arrange(chosen, inheritance.environment, FOLDER)
    except UserError as error:
        sys.stderr.write(message(str(error)))
        return 2
    return _wrap(chosen, command, inheritance, *tracer)


def _names_a_program(words: list[str]) -> bool:
    own = words[: words.index("--")] if "--" in words else words
    if not words or {"-h", "--help", "--version"}.intersection(own):
        return False
    return words[0].startswith("-")


def _wrap(
    chosen: options.Options,
    command: list[str],
    inheritance: Inheritance,
    prefix: list[str],
    settings: dict[str, str],
) -> int:
    libc.set_name("distprof")
    application.reserve_standard_descriptors()
    try:
        signals = Signals()
        preload = Preload(chosen, inheritance.environment)
        variables = {application.PROFILED: "1", options.AGGREGATOR_VARIABLE: None}
        app = application.Application(
            [*prefix, *command], inheritance, variables | settings | preload.variables
        )
        app.command = command
    except application.CannotRun as error:
        return error.report()
    except OSError as error:  # out of processes or descriptors
        sys.stderr.write(message(f"running without profiling: {error.strerror}"))
        return application.become(command, inheritance)

    try:
        from distprof_launcher import imports

        imports.economise()
        from distprof_launcher.wrapper import Wrapper

        Wrapper(app, signals, preload, chosen, inheritance).run()
    except Exception as error:  # noqa: BLE001 - no fault of ours may end the application
        application.say(message(f"profiling stopped: {error!r}"))
        preload.stop_listening()
        while app.status is None:
            signals.forward_pending(app)
            app.reap()
            signals.wait()
    signals.close()
    return app.end_likewise()
