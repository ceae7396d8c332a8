"""Manifests, the records beside them, and tags."""

from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from typing import Annotated, Any

import msgspec

from service_core.digests import DIGEST, digest_bytes, hex_of
from service_core.errors import Aborted, DataLoss, NotFound
from service_core.labels import relabelled
from service_core.store.backend import Backend
from service_core.store.leases import Leases
from service_core.store.manifest import MANIFEST_VERSION, Artifact, Manifest, Origin, Verification
from service_core.store.records import PARALLEL_READS, Records, check_version, decode
from service_core.store.references import Pinned, Tag, check_name, parse_reference

MANIFESTS = "manifests/sha256"
PUBLICATIONS = "artifacts"
TAGS = "tags"
LABELS = "labels"
_DIGEST: Any = Annotated[str, msgspec.Meta(pattern=f"^{DIGEST.pattern}$")]
_STRENGTH = {"skipped": 0, "smoke": 1, "compared": 2}


class _Publication(msgspec.Struct, frozen=True):
    """What differs between equal builds, and so stays out of the manifest."""

    create_time: datetime
    verification: Verification
    # By artifact name, from the latest build under that name.
    origins: dict[str, Origin]


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.encode(manifest, order="sorted")


class Artifacts:
    def __init__(self, backend: Backend, leases: Leases) -> None:
        self._backend = backend
        self._leases = leases
        self.tags: Records[str] = Records(backend, TAGS, _DIGEST, remedy="Delete the tag, or set it again.")
        self._publications = Records(backend, PUBLICATIONS, _Publication, remedy="Build the artifact again.")
        # By digest, and in it by name: two teams' equal builds have one digest.
        self._labels = Records(backend, LABELS, dict[str, dict[str, str]])
        # By name and key: each tag's version and digest when last listed. One name can have thousands.
        self._listed: dict[str, dict[str, tuple[str, str | None]]] = {}

    def resolve(self, reference: str) -> Pinned:
        """The name and digest that a reference means now."""
        parsed = parse_reference(reference)
        if isinstance(parsed, Pinned):
            return parsed
        if digest := self.tags.get(_tag_key(parsed)):
            return Pinned(parsed.name, digest)
        tags = ", ".join(key.replace("/", ":") for key in self.tags.versions(parsed.name))
        advice = f"Its tags are {tags}." if tags else "Build it first; `enginehouse artifacts` lists what exists."
        raise NotFound("ARTIFACT_NOT_FOUND", f"There is no artifact {parsed}. {advice}")

    def manifest(self, digest: str) -> Manifest:
        data = self._backend.read(f"{MANIFESTS}/{hex_of(digest)}")
        if data is None:
            raise _not_found(digest)
        subject = f"The manifest {digest}"
        if digest_bytes(data) != digest:
            raise DataLoss("MANIFEST_CORRUPTED", f"{subject} is damaged. Build it again, or delete its tags.")
        check_version(data, MANIFEST_VERSION, subject)
        return decode(data, Manifest, subject)

    def get(self, reference: str) -> Artifact:
        pinned = self.resolve(reference)
        return self.describe(pinned, self.tagged(pinned.name).get(pinned, []))

    def describe(self, pinned: Pinned, tags: list[str]) -> Artifact:
        manifest = self.manifest(pinned.digest)
        publication = self._publications.get(hex_of(pinned.digest))
        if publication is None:
            raise _not_found(pinned.digest)
        return Artifact(
            name=pinned.name,
            digest=pinned.digest,
            tags=tuple(tags),
            manifest=manifest,
            origin=publication.origins.get(pinned.name) or next(iter(publication.origins.values())),
            verification=publication.verification,
            create_time=publication.create_time,
            labels=self._labels_of(pinned),
        )

    def label(self, pinned: Pinned, changes: Mapping[str, str]) -> dict[str, str]:
        """Returns all its labels."""

        def change(old: dict[str, dict[str, str]] | None) -> dict[str, dict[str, str]]:
            return (old or {}) | {pinned.name: relabelled((old or {}).get(pinned.name, {}), changes)}

        with self._leases.hold([pinned.digest]):
            self.manifest(pinned.digest)
            return (self._labels.update(hex_of(pinned.digest), change, over_damage=True) or {})[pinned.name]

    def _labels_of(self, pinned: Pinned) -> dict[str, str]:
        """Damaged labels do not keep an artifact from being served."""
        return (self._labels.unless_damaged(hex_of(pinned.digest)) or {}).get(pinned.name, {})

    def tagged(self, name: str = "", damaged: list[str] | None = None) -> dict[Pinned, list[str]]:
        """The tags of every tagged artifact, or of those with one name. Damaged ones are added to `damaged`."""
        versions = self.tags.versions(name and check_name(name, "artifact name"))
        known = {key: entry for key, entry in self._listed.get(name, {}).items() if entry[0] == versions.get(key)}
        with ThreadPoolExecutor(PARALLEL_READS) as threads:
            outcomes = {key: threads.submit(self.tags.get, key) for key in versions if key not in known}
        for key, outcome in outcomes.items():
            if not isinstance(outcome.exception(), DataLoss):
                known[key] = versions[key], outcome.result()
            elif damaged is not None:
                damaged.append(key.replace("/", ":"))
        if known:
            self._listed[name] = known
        found = defaultdict(list)
        for key in versions:
            if key in known and (digest := known[key][1]):
                tag = Tag(*key.split("/"))
                found[Pinned(tag.name, digest)].append(tag.tag)
        return dict(found)

    def register(self, manifest: Manifest, name: str, origin: Origin, verification: Verification) -> str:
        """Store a manifest whose blobs are in place, inside `Store.hold`. A stronger verification is kept."""
        data = encode_manifest(manifest)
        digest = digest_bytes(data)
        self._backend.write(f"{MANIFESTS}/{hex_of(digest)}", data)

        def merge(old: _Publication | None) -> _Publication:
            old = old or _Publication(datetime.now(timezone.utc), verification, {})
            strongest = max(verification, old.verification, key=lambda one: _STRENGTH[one.kind])
            return _Publication(old.create_time, strongest, old.origins | {name: origin})

        self._publications.update(hex_of(digest), merge, over_damage=True)
        return digest

    def tag(self, tag: Tag, digest: str, expected: str | None = None) -> None:
        """Point a tag at an artifact. With `expected`, only if it has that digest now; "" means no such tag."""

        def move(current: str | None) -> str:
            if expected is not None and (current or "") != expected:
                now = f"points at {current}" if current else "does not exist"
                raise Aborted("TAG_MOVED", f"The tag {tag} {now}, which is not what the call expected.")
            return digest

        with self._leases.hold([digest]):
            self.describe(Pinned(tag.name, digest), [])
            self.tags.update(_tag_key(tag), move, over_damage=True)

    def target(self, tag: Tag) -> str:
        """What `tag` would have to expect: the tag's digest, or "" if it is absent or damaged."""
        return self.tags.unless_damaged(_tag_key(tag)) or ""

    def untag(self, reference: str) -> list[Tag]:
        """Remove a tag, even a damaged one, or, given a digest, all of that name's tags on it."""
        parsed = parse_reference(reference)
        try:
            digest = self.resolve(reference).digest
        except DataLoss:
            digest = ""
        if isinstance(parsed, Tag):
            tags = [parsed]
        else:
            tags = [Tag(parsed.name, tag) for tag in self.tagged(parsed.name).get(parsed, [])]
        if not tags:
            raise NotFound("ARTIFACT_NOT_FOUND", f"No tag of {parsed.name} points at {digest}.")
        for tag in tags:
            self.tags.update(_tag_key(tag), lambda current: None if current == digest else current, over_damage=True)
        return tags


def _tag_key(tag: Tag) -> str:
    return f"{tag.name}/{tag.tag}"


def _not_found(digest: str) -> NotFound:
    return NotFound(
        "ARTIFACT_NOT_FOUND", f"There is no artifact {digest}. If it had no tag, it may have been collected."
    )
