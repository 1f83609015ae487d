"""Labels each variant with its algorithm and the settings that distinguish it."""

import sys
from collections import defaultdict

from .flags import RAA_FLAGS, format_value
from .variants import ALGORITHM_NAMES, Study, Variant

ABBREVIATIONS = {"target_network_frequency": "period", "total_timesteps": "steps", "learning_rate": "lr"}


def get_algorithm_name(variant: Variant) -> str:
    if variant.script not in ALGORITHM_NAMES:
        return variant.script
    prefix = "RAA-" if variant.uses_raa or variant.script.startswith("raa_") else ""
    return prefix + ALGORITHM_NAMES[variant.script]


def is_distinguishing(name: str, variant: Variant, variants: list[Variant]) -> bool:
    """Whether the setting varies within the variant's algorithm, or no other algorithm of its family has its value."""
    value = format_value(variant.settings[name])
    same_algorithm = [other for other in variants if get_algorithm_name(other) == get_algorithm_name(variant)]
    if any(format_value(other.settings.get(name)) != value for other in same_algorithm):
        return True
    if name in RAA_FLAGS or name == "source":
        return False
    relatives = [other for other in variants if other.family == variant.family and other not in same_algorithm]
    other_values = {format_value(other.settings[name]) for other in relatives if name in other.settings}
    return bool(other_values) and value not in other_values


def assign_labels(study: Study) -> None:
    """A setting that distinguishes an algorithm's variants on one task is shown on all, so one legend serves all."""
    shown_names: dict[str, set[str]] = defaultdict(set)
    for variants in study.values():
        for variant in variants:
            names = {name for name in variant.settings if is_distinguishing(name, variant, variants)}
            if get_algorithm_name(variant).startswith("RAA-") and not variant.uses_raa:
                names |= {"m", "beta"}
            shown_names[get_algorithm_name(variant)] |= names
    for variants in study.values():
        for variant in variants:
            names = shown_names[get_algorithm_name(variant)] & variant.settings.keys()
            variant.label_settings = {name: variant.settings[name] for name in sorted(names)}
            details = []
            for name, value in variant.label_settings.items():
                details.append(f"{ABBREVIATIONS.get(name, name)}={format_value(value)}")
            variant.label = get_algorithm_name(variant) + (f" ({', '.join(details)})" if details else "")


def list_labels(study: Study) -> list[str]:
    return list(dict.fromkeys(variant.label for variants in study.values() for variant in variants))


def replace_labels(study: Study, replacements: dict[str, str]) -> None:
    """Maps default labels to the user's."""
    labels = list_labels(study)
    if unknown_labels := [label for label in replacements if label not in labels]:
        sys.exit(f"--labels: no variant is labelled {unknown_labels[0]!r}; the labels are: {'; '.join(labels)}")
    for task, variants in study.items():
        for variant in variants:
            variant.label = replacements.get(variant.label, variant.label)
        if replacements and len({variant.label for variant in variants}) < len(variants):
            sys.exit(f"--labels gives two variants of {task} the same label")
