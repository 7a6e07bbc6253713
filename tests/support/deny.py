#!/usr/bin/python3
"""deny.py CALL PROGRAM [ARGS]: runs a program in which a system call fails, as in a container."""

import ctypes
import errno
import os
import platform
import struct
import sys

NUMBERS = {
    "x86_64": {"memfd_create": 319, "process_vm_readv": 310},
    "aarch64": {"memfd_create": 279, "process_vm_readv": 270},
}
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL, ALLOW = 0x00050000, 0x7FFF0000
SET_SECCOMP, SET_NO_NEW_PRIVILEGES, MODE_FILTER = 22, 38, 2

steps = [
    (LOAD, 0, 0, 0),
    (JUMP_IF_EQUAL, 0, 1, NUMBERS[platform.machine()][sys.argv[1]]),
    (RETURN, 0, 0, FAIL | errno.EPERM),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
prctl = ctypes.CDLL(None).prctl
if prctl(SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0) or prctl(SET_SECCOMP, MODE_FILTER, program, 0, 0):
    sys.exit("deny.py: system calls cannot be filtered here")
os.execvp(sys.argv[2], sys.argv[2:])
