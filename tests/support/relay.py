"""Stands for a program that runs in a fork of a server: `python relay.py ADDRESS ARGUMENTS`. See fork_server.py."""

import json
import os
import signal
import socket
import sys

KILL = signal.SIGRTMIN  # asks for a SIGKILL, which a relay could not catch and pass on
PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, KILL}


def main(address, *arguments):
    signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    (server := socket.socket(socket.AF_UNIX)).connect(address)
    socket.send_fds(server, [b"\0"], [0, 1, 2])
    request = {"arguments": arguments, "environment": dict(os.environ), "folder": os.getcwd()}
    server.sendall(f"{json.dumps(request)}\n".encode())
    answers = server.makefile()
    fork = os.pidfd_open(int(answers.readline()))
    for number in PASSED_ON:
        signal.signal(
            number, lambda got, _: signal.pidfd_send_signal(fork, signal.SIGKILL if got == KILL else got)
        )
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    status = int(answers.readline())
    if status < 0:
        if -status in PASSED_ON:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
