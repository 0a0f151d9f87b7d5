"""The command line. Commands import what they need late, so that `--help` is quick."""

import os
import signal
import sys
import traceback

import click

from shardcheck.cli import checking, faults, qualifying, reach, reporting, running, selftest
from shardcheck.errors import HarnessError, ResetError, UsageError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="shardcheck")
def shardcheck() -> None:
    """Checks that a JAX backend computes sharded programs correctly.

    \b
    Exit status:
      0  nothing new failed
      1  a finding that is not known (with --strict, or in your own program, any finding)
      2  bad usage or input, or the backend did not start
      3  too little was proved
    """


for command in (
    running.run,
    running.hunt,
    checking.check,
    running.replay,
    qualifying.qualify,
    qualifying.verify,
    qualifying.profile,
    reporting.diff,
    reporting.report,
    reach.reach,
    selftest.selftest,
    faults.faults,
):
    shardcheck.add_command(command)


def main() -> None:
    # These arrays are tiny, and idle BLAS threads spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = shardcheck.main(prog_name="shardcheck", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        status = 2
    except click.Abort:
        status = 130
    except (UsageError, HarnessError, ResetError) as error:
        click.echo(f"shardcheck: {error}", err=True)
        status = 2 if isinstance(error, UsageError) else 3
    except OSError as error:
        click.echo(f"shardcheck: {error}", err=True)
        status = 3
    except Exception:
        traceback.print_exc()
        status = 3
    sys.exit(status)
