"""Write a model's metadata as the real runtime gives it: `python runtime_metadata.py MODEL.mnn OUT.json`.

The Python binding leaves it out, so this calls `Module::getInfo` in the Linux wheel's library and reads the std::map.
"""

import ctypes
import json
import sys

import _mnncengine

LOAD = "_ZN3MNN7Express6Module4loadERKSt6vectorISsSaISsEES6_PKcPKNS1_6ConfigE"
GET_INFO = "_ZNK3MNN7Express6Module7getInfoEv"
BIZ_CODE, MAP_ROOT = 13, 16  # in words from the start of Module::Info


def word(address, index):
    return ctypes.c_size_t.from_address(address + 8 * index).value


def text(address):
    """The wheel's strings are pointers to characters, with the length three words before them."""
    return ctypes.string_at(address, word(address, -3)).decode()


def items(node):
    """A node of the tree is a colour, a parent, two children, a key and a value."""
    if not node:
        return {}
    return items(word(node, 2)) | {text(word(node, 4)): text(word(node, 5))} | items(word(node, 3))


if __name__ == "__main__":
    library, no_names = ctypes.CDLL(_mnncengine.__file__), (ctypes.c_void_p * 3)()
    load, get_info = getattr(library, LOAD), getattr(library, GET_INFO)
    load.restype = get_info.restype = ctypes.c_void_p
    info = get_info(ctypes.c_void_p(load(no_names, no_names, sys.argv[1].encode(), None)))
    with open(sys.argv[2], "w") as file:
        json.dump([items(word(info, MAP_ROOT)), text(word(info, BIZ_CODE))], file)
