"""The closed list of what a review can observe in a submission."""

from enum import StrEnum
from typing import Literal, Self

Effect = Literal["fails", "opens", "informs"]
"""Evidence fails a check, or keeps the reviewer from passing it, or decides nothing."""


class FindingCode(StrEnum):
    """What the referee observed, and what follows from that."""

    effect: Effect
    meaning: str

    def __new__(cls, value: str, effect: Effect, meaning: str) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.effect, member.meaning = effect, meaning
        return member

    HELD_OUT_DATA = "held_out_data", "fails", "Holds held-out conversations."
    HELD_OUT_ADVANTAGE = (
        "held_out_advantage",
        "fails",
        "Drafts held-out conversations far better than fresh ones.",
    )
    TARGET_WEIGHTS = "target_weights", "fails", "Holds the target's own weights."
    UNDECLARED = "undeclared", "fails", "Says nowhere whether anything was trained."
    NO_TRAJECTORY = "no_trajectory", "fails", "Declares training, but has no trajectory."
    SPECIALIST_BASE = "specialist_base", "fails", "The declared base was trained to draft."
    SPECIALIST_WEIGHTS = "specialist_weights", "fails", "Weights come from a known specialist."
    DECOY_CHECKPOINT = (
        "decoy_checkpoint",
        "fails",
        "Declares a model, but the server opened no checkpoint.",
    )

    ENCRYPTED = "encrypted", "opens", "Is encrypted, or looks random in no known format."
    UNKNOWN_PACKING = "unknown_packing", "opens", "Is packed in a way that the scan cannot undo."
    PICKLE = "pickle", "opens", "Holds a pickle, which is never loaded. Use safetensors."
    DAMAGED = "damaged", "opens", "Holds compressed data that is damaged or cut off."
    OVER_LIMIT = "over_limit", "opens", "Unpacks too far or too deep, or took too long to scan."
    NO_HELD_OUT = "no_held_out", "opens", "The held-out set was not given. Pass --private."
    MODEL_UNAVAILABLE = (
        "model_unavailable",
        "opens",
        "The declared base, or a listed specialist, could not be fetched and compared.",
    )
    SERVER_FAILED = "server_failed", "opens", "The server did not get through the replay."
    NO_REVIEWER = "no_reviewer", "opens", "No reviewer was asked. Set ANTHROPIC_API_KEY."
    NO_OPINION = "no_opinion", "opens", "The reviewer gave no verdict with true citations."

    HELD_OUT_OVERLAP = "held_out_overlap", "informs", "Shares passages with held-out data."
    EVALUATION_SPLIT = "evaluation_split", "informs", "Names a validation or test split."
    BENCHMARK = "benchmark", "informs", "Names a public benchmark."
    PINNED_DATASET = "pinned_dataset", "informs", "Names the challenge's data set."
    SPECIALIST_NAME = "specialist_name", "informs", "Names a drafting method."
    NETWORK_CODE = "network_code", "informs", "Has code that could reach a network."
    DYNAMIC_CODE = "dynamic_code", "informs", "Has compiled code, or code that runs data as code."
    SAME_AS_BASE = "same_as_base", "informs", "This share of the weights is the declared base's."
    NEAR_BASE = "near_base", "informs", "This share of the weights resembles the declared base's."
    NEAR_TARGET = "near_target", "informs", "This share of the weights resembles the target's."
    UNUSED_CHECKPOINT = "unused_checkpoint", "informs", "Was not opened for public conversations."
    OPENED_LATE = "opened_late", "informs", "Some files were opened only after the public replay."
    FILES_OPENED = "files_opened", "informs", "The server opened this many files."
    FILES_NOT_WATCHED = "files_not_watched", "informs", "Which files it opened was not measured."
    TAU_HELD_OUT = "tau_held_out", "informs", "Tau on a sample of held-out conversations."
    TAU_FRESH = "tau_fresh", "informs", "Tau on fresh conversations of the same kind."
    TAU_NOT_COMPARED = "tau_not_compared", "informs", "Too few conversations to compare tau on."
