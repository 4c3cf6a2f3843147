"""Train and score the built-in model tng100: python benchmarks/galaxy_tng100.py STEP HOSTS DIRECTORY.

HOSTS is TNG100-1's group catalogue or a host table, and DIRECTORY receives the datasets and models. The steps:

- train: builds the dataset, and trains DIRECTORY/tng100 on all but the validation hosts.
- validate: scores that model on its validation hosts, which are the only hosts that settings are chosen on.
- cross-validate: scores every other host with a model that was not trained on it, and adds the scores and the
  credit to the card of DIRECTORY/tng100.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from halfmode import galaxies
from halfmode.galaxies.counts.likelihoods import compute_expected_counts
from halfmode.galaxies.predictor.apertures import truncate_image
from halfmode.galaxies.predictor.validation import compute_count_scores
from halfmode.galaxies.readers.boxes import find_box, open_box
from halfmode.inference.coverage import estimate_with_bootstrap

BUILD_SETTINGS = {
    "band": "F814W",
    "extra_bands": ["F606W"],
    "pixels": 160,
    "pixel_kpc": 2,
    "oversampling": 2,
    "noise": 1e25,
    "validation_share": 0.15,
    "test_share": 0,
}
MAX_HOST_COUNT, VIEW_COUNT, FOLD_COUNT, SAMPLE_COUNT = 618, 6, 5, 200
CREDIT = "Trained on group catalogue data of IllustrisTNG, TNG100-1 (Nelson et al. 2019)."
# Each input's aperture radius in kpc, and its number of bands.
INPUTS = {
    "whole field, two bands": (np.inf, 2),
    "whole field, F814W": (np.inf, 1),
    "within 40 kpc, F814W": (40, 1),
    "within 10 kpc, two bands": (10, 2),
    "within 10 kpc, F814W": (10, 1),
    "within 4 kpc, F814W": (4, 1),
}


def build_datasets(hosts_path, directory):
    """Return the training set, and new views of the same hosts without thinning."""
    options = {"galaxies": MAX_HOST_COUNT, "threads": 1}
    training = galaxies.build(hosts_path, directory / "data.h5", views=VIEW_COUNT, overrides=BUILD_SETTINGS, **options)
    cold_settings = {**BUILD_SETTINGS, "box.wdm_kev": [np.inf, np.inf]}
    cold = galaxies.build(hosts_path, directory / "cold.h5", views=1, overrides=cold_settings, seed=1, **options)
    return training, cold


def score_hosts(model, dataset, indices):
    """Return `scores[input][name]`, with one value for the first view of each host in `indices`."""
    with dataset.image_reader() as read_images:
        images = read_images(indices, np.zeros(len(indices), int))
    summaries = {"no image": None}
    for name, (radius_kpc, band_count) in INPUTS.items():
        truncated = truncate_image(images, radius_kpc / model.optics.pixel_kpc)
        truncated[:, band_count:] = np.nan
        summaries[name] = model.summarise(truncated)
    rng, scores = np.random.default_rng(0), {}
    summaries["shuffled image"] = summaries[next(iter(INPUTS))][rng.permutation(len(indices))]
    wdm_kev = 1 / np.maximum(dataset.parameters["inverse_wdm"][indices], 1e-9)
    for name, summary in summaries.items():
        samples = model.sample(summary, wdm_kev, SAMPLE_COUNT, rng)
        expected_totals = compute_expected_counts(model.fit_settings.bin_edges[[0, -1]], samples)[..., 0]
        scores[name] = compute_count_scores(dataset.counts[indices].sum(1), expected_totals, rng)
        head, contexts = model.conditioned(summary, np.clip(1 / wdm_kev, *model.known.inverse_wdm))
        projected_counts = dataset.projected_counts[indices]
        with torch.no_grad():
            log_probability = head.projected.compute_log_probability(contexts, torch.as_tensor(projected_counts))
            log_mean, log_std = (values.numpy() for values in head.projected(contexts))
        scores[name] |= {
            "projected_log_probability": log_probability.numpy(),
            "projected_std": log_std / np.log(10),
            "projected_excess": projected_counts.mean(1) / np.exp(log_mean + log_std**2 / 2),
        }
    return scores


def print_scores(title, fold_scores):
    """Print a table of the scores, and return each input's scatter (dex) and 68% coverage of the total count."""

    def estimate(values, statistic=np.mean):
        return estimate_with_bootstrap(values, np.arange(len(values)), np.random.default_rng(0), statistic)

    scores = {
        name: {key: np.concatenate([fold[name][key] for fold in fold_scores]) for key in values}
        for name, values in fold_scores[0].items()
    }
    baseline = scores["no image"]["projected_log_probability"]
    print(f"{title}, {len(baseline)} hosts")
    print("input | scatter | bias | 68% | 95% | projected: gain | predicted width | observed / predicted")
    for name, values in scores.items():
        errors, levels = values["count_error"], values["count_level"]
        print(
            f"{name} | {estimate(errors, np.std):.3f} | {errors.mean():+.3f} | {estimate(levels <= 0.68):.2f} | "
            f"{np.mean(levels <= 0.95):.2f} | {estimate(values['projected_log_probability'] - baseline):+.3f} | "
            f"{np.median(values['projected_std']):.2f} | {estimate(values['projected_excess']):.2f}"
        )
    return {
        name: {
            "count_scatter": round(float(values["count_error"].std()), 3),
            "count_coverage68": round(float(np.mean(values["count_level"] <= 0.68)), 3),
        }
        for name, values in scores.items()
    }


def print_linear_baseline(hosts_path, cold, folds):
    """Print the scatter about a linear fit to the central galaxy's r magnitude, g − r and log size."""
    box = open_box(find_box(hosts_path, None).catalogue)
    hosts, rows = dict(box.iterate_hosts(1e12, np.inf)), []
    for number in cold.boxes:
        members = box.read_members(hosts[number])
        rows.append([1, *members.magnitudes[0], np.log10(members.stellar_half_mass_radii[0])])
    features, log_counts, errors = np.array(rows), np.log10(cold.counts.sum(1)), []
    for indices in folds:
        coefficients = np.linalg.lstsq(np.delete(features, indices, 0), np.delete(log_counts, indices))[0]
        errors += list(log_counts[indices] - features[indices] @ coefficients)
    print(f"Linear fit to catalogue properties: {np.std(errors):.3f} dex")


def run_cross_validation(hosts_path, training, cold, directory):
    """Train a model for each fold of the hosts outside the validation split, and score the fold that it omits."""
    folds = np.array_split(np.random.default_rng(0).permutation(training.in_split("train")), FOLD_COUNT)
    print_linear_baseline(hosts_path, cold, folds)
    thinned_scores, cold_scores = [], []
    for fold, indices in enumerate(folds):
        split = training.split.copy()
        split[indices] = "test"
        model = galaxies.train(replace(training, split=split), directory / f"fold{fold}", recipe="annular", threads=1)
        thinned_scores.append(score_hosts(model, training, indices))
        cold_scores.append(score_hosts(model, cold, indices))
    scores = {"cold": print_scores("Cold", cold_scores), "thinned": print_scores("Thinned", thinned_scores)}
    card_path = directory / "tng100" / "model.json"
    card = json.loads(card_path.read_text())
    card |= {"credit": CREDIT, "cross_validation": {"folds": FOLD_COUNT, "hosts": sum(map(len, folds)), **scores}}
    card_path.write_text(json.dumps(card, indent=1) + "\n")


def main(step, hosts_path, directory):
    torch.set_num_threads(1)
    directory.mkdir(parents=True, exist_ok=True)
    training, cold = build_datasets(hosts_path, directory)
    if step == "train":
        print(galaxies.train(training, directory / "tng100", recipe="annular", threads=1))
    elif step == "validate":
        model = galaxies.load_model(directory / "tng100")
        print_scores("Cold validation", [score_hosts(model, cold, training.in_split("validation"))])
    elif step == "cross-validate":
        run_cross_validation(hosts_path, training, cold, directory)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
