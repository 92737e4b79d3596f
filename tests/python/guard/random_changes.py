"""Makes seeded changes below the working folder, each in a process chosen by chance, and prints what it then sees.

Arguments: SEED COUNT [kill]. Under the guard it must print what it prints on a real disk.
"""

import mmap
import multiprocessing
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

PARTS = ["old.pt", "notes.txt", "run", "run", "inner", "latest", "model.pt", "a", "a", "b", "a.txt"]
SET_TIMES = 10**6  # times up to this one were set by a change; later ones are the clock's


def update(name, _, number):
    with open(name, "r+b") as file:
        file.write(b"%d" % number)


def map_and_write(name, _, number):
    with open(name, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[0] = number % 256


def append_beside_a_reader(name, _, number):
    with open(name, "rb", buffering=0) as reader, open(name, "ab", buffering=0) as writer:
        writer.write(b"+%d" % number)
        return reader.read()


def write_in_a_moved_folder(name, other, number):
    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY)
    os.rename(name, other)
    os.write(os.open("a.txt", os.O_WRONLY | os.O_CREAT, dir_fd=folder), b"%d" % number)
    return sorted(os.listdir(folder))


def look_from_within(name, other, _):
    top = os.getcwd()
    os.chdir(name)
    try:
        return os.path.relpath(os.getcwd(), top), sorted(os.listdir()), os.path.exists(f"../{other}")
    finally:
        os.chdir(top)


def set_mode(name, _, number):
    folder_modes, file_modes = (0o755, 0o700), (0o644, 0o400, 0o755)
    modes = folder_modes if os.path.isdir(name) else file_modes
    os.fchmod(os.open(name, os.O_RDONLY), modes[number % len(modes)])


CALLS = [
    lambda name, _, number: Path(name).write_bytes(b"%d" % number),
    lambda name, _, number: Path(name).write_bytes(b"%d" % number),
    lambda name, _, number: Path(name).touch(exist_ok=False),
    lambda name, _, number: os.truncate(name, number % 7),
    lambda name, _, number: os.utime(name, (number, number)),
    lambda name, *_: os.mkdir(name),
    lambda name, *_: os.makedirs(name),
    lambda name, *_: os.remove(name),
    lambda name, *_: os.rmdir(name),
    lambda name, *_: shutil.rmtree(name),
    lambda name, other, _: os.symlink(other, name),
    lambda name, other, _: os.link(name, other),
    lambda name, other, _: os.rename(name, other),
    lambda name, other, _: os.rename(name, other),
    lambda name, other, _: shutil.copy2(name, other),
    update,
    map_and_write,
    append_beside_a_reader,
    write_in_a_moved_folder,
    look_from_within,
    set_mode,
]
COMMANDS = [
    'rm -rf "$0"',
    'mv "$0" "$1"',
    'cp -a "$0" "$1"',
    'echo "$2" >> "$0"',
    'mkdir -p "$0" && cd "$0" && echo "$2" > b',
    'sed -i "s/a/$2/" "$0"',
    'chmod u+x "$0" && touch -d "@$2" "$0"',
    'find "$0" | sort; ls -a "$0"; cat "$0"',
]


def attempt(call, *arguments):
    try:
        print(CALLS[call](*arguments), flush=True)
    except (OSError, ValueError) as error:
        print(type(error).__name__, getattr(error, "errno", None), flush=True)


def seen(top):
    def describe(path):
        info = os.lstat(path)
        if stat.S_ISLNK(info.st_mode):
            return os.readlink(path)
        is_file = stat.S_ISREG(info.st_mode)
        return oct(info.st_mode), is_file and (Path(path).read_bytes(), min(info.st_mtime, SET_TIMES))

    paths = [os.path.join(parent, name) for parent, folders, files in os.walk(top) for name in folders + files]
    return sorted(paths), [describe(path) for path in sorted(paths)]


def main(seed, count, *ending):
    chance = random.Random(int(seed))
    for _ in range(int(count)):
        existing = [path.removeprefix("./") for path in seen(".")[0]] or ["a"]
        name, other = (
            chance.choice(
                [chance.choice(existing), chance.choice(PARTS), f"{chance.choice(existing)}/{chance.choice(PARTS)}"]
            )
            for _ in range(2)
        )
        change = chance.randrange(len(CALLS)), name, other, chance.randrange(SET_TIMES)
        (way,) = chance.choices(["here", "fork", "spawn", "program"], [20, 10, 1, 10])
        print(way, change, flush=True)
        if way == "here":
            attempt(*change)
        elif way == "program":
            command = chance.choice(COMMANDS)
            if not command.startswith("cp") or not os.path.realpath(other).startswith(os.path.realpath(name)):
                words = ["/bin/sh", "-c", command, *map(str, change[1:])]
                done = subprocess.run(words, capture_output=True, env={"PATH": os.defpath})
                print(command, done.returncode, done.stdout)
        else:
            child = multiprocessing.get_context(way).Process(target=attempt, args=change)
            child.start()
            child.join()
        print(seen("."), flush=True)
    if ending:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
