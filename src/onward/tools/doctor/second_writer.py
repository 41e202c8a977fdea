"""A program that tries to become the writer of the folder that it is given, and prints what happened."""

import sys

from onward.errors import OnwardError
from onward.storage.folder import open_folder
from onward.storage.lock import Lock

ADMITTED, REFUSED = "admitted", "refused"


def try_to_write(location: str) -> str:
    folder = open_folder(location)
    try:
        Lock(folder, lambda _: None).release()
    except OnwardError:
        return REFUSED
    return ADMITTED


if __name__ == "__main__":
    print(try_to_write(sys.argv[1]))
