"""Starts Python programs in a fork of a process that has imported torch already, which saves each some seconds.

A test starts a relay (relay.py) as it would start Python. The relay hands its arguments, environment and standard
streams to the server, passes signals on to the fork, and ends as the fork does. The fork runs the program at the top
level of its interpreter, so threads, `atexit` and the exit status behave as they do in a new one.
"""

import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import types
from contextlib import suppress
from pathlib import Path

FOLDER, OWNER = "FORK_SERVERS_FOLDER", "FORK_SERVERS_OWNER"  # set by the process that the servers end with


def address_of(modules, environment):
    """Of the server that has imported these. The first process of a test run to ask starts it."""
    address = Path(os.environ[FOLDER], str(len(modules)))
    with open(f"{address}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not address.exists():
            command = [sys.executable, "-m", __name__, address, *modules]
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
            with subprocess.Popen(command, env=environment, cwd=address.parent, **streams) as starter:
                starter.stdout.readline()
    return address


def serve(address, modules):
    """It returns only in a fork, with the request that the fork is to run."""
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # so that a fork's collections neither walk nor copy what was imported
    (server := socket.socket(socket.AF_UNIX)).bind(address)
    server.listen()
    print("ready", flush=True)
    if os.fork():  # the starter is waited for, and this goes on without it
        os._exit(0)
    owner, forks = os.pidfd_open(int(os.environ[OWNER])), {}
    while owner not in (ready := select.select([owner, server, *forks], [], [])[0]):
        for ended in forks.keys() & ready:
            _report(ended, *forks.pop(ended))
        if server in ready:
            relay = server.accept()[0]
            streams = socket.recv_fds(relay, 1, 3)[1]
            request = relay.makefile().readline()
            if request and not (pid := os.fork()):
                for target, stream in enumerate(streams):
                    os.dup2(stream, target)
                for each in (server, relay, *(other for _, other in forks.values())):
                    each.close()
                for descriptor in (owner, *forks, *streams):
                    os.close(descriptor)
                return json.loads(request)
            for stream in streams:
                os.close(stream)
            if request:
                forks[os.pidfd_open(pid)] = pid, relay
                _tell(relay, pid)
    for pid, _ in forks.values():
        os.kill(pid, signal.SIGKILL)
    os._exit(0)


def _report(descriptor, pid, relay):
    os.close(descriptor)
    with relay:
        _tell(relay, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _tell(relay, number):
    with suppress(OSError):  # the relay has been killed
        relay.sendall(b"%d\n" % number)


def run(arguments, environment, folder):
    """As `python *arguments` would."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.orig_argv = [sys.executable, *arguments]
    arguments = arguments[1:] if arguments[0] == "-u" else arguments
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], folder
        runpy._run_module_as_main(arguments[1])
    elif arguments[0] == "-c":
        sys.argv, sys.path[0] = ["-c", *arguments[2:]], ""
        exec(compile(arguments[1], "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(arguments[0])
        sys.argv, sys.path[0] = arguments, os.path.dirname(main.__file__)
        exec(compile(Path(main.__file__).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    __name__ = "fork_server"  # so that the program's frame is the only one of a main module
    run(**serve(sys.argv[1], sys.argv[2:]))
