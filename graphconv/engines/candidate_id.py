"""The structured form of a candidate's name."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class CandidateId:
    """Identifies a candidate as `rewrite/engine:family_setting_setting`, or a group by a prefix.

    Attributes:
        engine: "cudnn", "triton" or "cpu".
        family: A kernel such as "gemm", or a cuDNN engine number such as "eng28".
        settings: The config within that family, such as ("m128", "n64").
        rewrites: The rewrites around the engine, outermost first. A variant follows a hyphen, as in
            "repack-crsk".
    """

    engine: str
    family: str = ""
    settings: tuple[str, ...] = ()
    rewrites: tuple[str, ...] = ()

    @classmethod
    def parse_name(cls, name: str) -> "CandidateId":
        *rewrites, leaf = name.split("/")
        head, *settings = leaf.split("_")
        engine, _, family = head.partition(":")
        return cls(engine, family, tuple(settings), tuple(rewrites))

    @property
    def family_id(self) -> "CandidateId":
        """This ID without its settings, such as "split/cudnn:eng28"."""
        return replace(self, settings=())

    @property
    def engine_id(self) -> "CandidateId":
        """Only the rewrites and the engine, such as "split/cudnn"."""
        return CandidateId(self.engine, rewrites=self.rewrites)

    def with_rewrite(self, rewrite: str) -> "CandidateId":
        return replace(self, rewrites=(rewrite, *self.rewrites))

    def has_rewrite(self, name: str) -> bool:
        """Return whether a rewrite is `name` or a variant of it."""
        return any(name in (rewrite, rewrite.partition("-")[0]) for rewrite in self.rewrites)

    def matches_exclusion(self, name: str) -> bool:
        """Return whether the entry `name` of `Options.exclude_engines` covers this ID."""
        leaf = replace(self, rewrites=())
        groups = (self, self.family_id, leaf, leaf.family_id, leaf.engine_id)
        return self.has_rewrite(name) or name in map(str, groups)

    def __str__(self) -> str:
        head = f"{self.engine}:{self.family}" if self.family else self.engine
        return "/".join([*self.rewrites, "_".join([head, *self.settings])])
