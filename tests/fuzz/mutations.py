"""Ways to damage a file. Most know its format, since a changed byte alone seldom gets past the first check."""

import gzip
import io
import json
import pickle
import pickletools
import re
import tarfile
import zipfile

import yaml

NUMBERS = (0, 1, -1, 2, 3, 255, 4096, 10**7, 2**31 - 1, 2**32, 2**47, 2**63, 2**64, -(2**63), 10**30)
TEXTS = ("", " ", "a", "<s>", "<unk>", "</w>", "@@", "../a", "/a", "a\nb", "\0", "\ud800", "²", "(", "9" * 5000, "${a}")
VALUES = (
    *NUMBERS,
    *TEXTS,
    None,
    True,
    0.5,
    1e300,
    float("nan"),
    (),
    (0,),
    (1,) * 70,
    (0, 2**47),
    ((),),
    {},
    {"a": {}},
    [],
)


def raw(data, random):
    # Indexes lie at either end of a file.
    near = int(random.expovariate(1 / 200)) % (len(data) + 1)
    at = random.choice([near, len(data) - near, random.randint(0, len(data))])
    width = random.choice([1, 1, 2, 4, 8, 64])
    number = (random.choice(NUMBERS) % 256**width).to_bytes(width, "little")
    middle = random.choice([random.randbytes(width), number, number, b"", data[at : at + width] * 2])
    return data[:at] + middle + (data[at + width :] if random.random() < 0.9 else b"")


def words(data, random):
    parts = re.split(random.choice([rb"(\s)", rb"(\n)", rb"(\d+)"]), data)
    odd = str(random.choice([*NUMBERS, *TEXTS, "!!bool a", "!!int", "&a [*a]"])).encode(errors="surrogatepass")
    parts[random.randrange(len(parts))] = random.choice([odd, odd, random.choice(parts)])
    return b"".join(parts)


def tree(value, random):
    """One value somewhere in a document is replaced, removed or renamed."""
    if not isinstance(value, dict | list) or not value or random.random() < 0.03:
        return json.loads(json.dumps(random.choice(VALUES)))
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if random.random() < 0.9:
        value[key] = tree(value[key], random)
    elif isinstance(value, dict):
        value[random.choice([*TEXTS, 1, None])] = value.pop(key)
    else:
        del value[key]
    return value


def json_file(data, random):
    return json.dumps(tree(json.loads(data), random)).encode()


def yaml_file(data, random):
    return yaml.safe_dump(tree(yaml.safe_load(data), random)).encode()


def safetensors_file(data, random):
    end = 8 + int.from_bytes(data[:8], "little")
    index = json_file(data[8:end], random)
    return len(index).to_bytes(8, "little") + index + data[end:]


def pickles(data, random, count=1):
    """One opcode of the `count` pickles that a file starts with is replaced, removed or repeated."""
    file, opcodes = io.BytesIO(data), []
    for _ in range(count):
        opcodes += [
            (opcode, data[start : file.tell()])
            for opcode, _, start in pickletools.genops(file)
            if opcode.name != "FRAME"
        ]
    codes = [code for _, code in opcodes]
    if random.random() < 0.7:
        at = random.choice([at for at, (opcode, _) in enumerate(opcodes) if _is_constant(opcode)])
        constant = pickletools.optimize(pickle.dumps(random.choice(VALUES), 2))[2:-1]
        codes[at] = random.choice([constant, random.choice([code for opcode, code in opcodes if _is_constant(opcode)])])
    else:
        at = random.randrange(len(codes))
        codes[at] = random.choice([b"", codes[at] * 2, random.choice(codes)])
    return b"".join(codes) + file.read()


def _is_constant(opcode):
    return not opcode.stack_before and len(opcode.stack_after) == 1 and opcode.name != "MARK"


def torch_file(data, random):
    if not data.startswith(b"PK"):
        return pickles(data, random, count=5)
    target = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, pickles(old.read(name), random) if name.endswith("data.pkl") else old.read(name))
    return target.getvalue()


def tar_file(data, random):
    """One member's header is changed, with a right checksum."""
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        member = random.choice(tar.getmembers())
    start, end = member.offset, member.offset_data
    change = random.randrange(4)
    if change == 0:
        member.name = random.choice([*TEXTS[:11], "mp_rank_" + "9" * 5000 + "/model_weights.ckpt", member.name + "/a"])
    elif change == 1:
        member.type = random.choice([b"1", b"2", b"5", b"L", b"K", b"S", b"x", b"g", b"?"])
    elif change == 2:
        member.size = random.choice([*NUMBERS[:-1], -512, -1024])
    else:
        keys = ("size", "path", "hdrcharset", "GNU.sparse.map", "GNU.sparse.size", "GNU.sparse.realsize")
        member.pax_headers = {random.choice(keys): str(random.choice([*NUMBERS, -1536, *TEXTS[:11]]))}
    data = data[:start] + member.tobuf(tarfile.PAX_FORMAT if change == 3 else tarfile.GNU_FORMAT) + data[end:]
    return raw(gzip.compress(data, 1, mtime=0), random) if random.random() < 0.2 else data


_BY_NAME = {
    r"\.(json|zarray)$": (json_file, json_file, words),
    r"\.yaml$": (yaml_file, yaml_file, words),
    r"\.safetensors$": (safetensors_file,),
    r"\.metadata$": (pickles,),
    r"\.(pt|bin|ckpt)$": (torch_file,),
    r"\.nemo$": (tar_file,),
    r"\.txt$|codes$": (words,),
}


def mutate(name, data, random):
    informed = next((ways for pattern, ways in _BY_NAME.items() if re.search(pattern, name)), (raw,))
    if random.random() < 0.75:
        return random.choice(informed)(data, random)
    for _ in range(random.randint(1, 3)):
        data = raw(data, random)
    return data
