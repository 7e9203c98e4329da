"""`make bench-fit`: `wudabench fit` with default settings against scikit-learn and cleanlab.

Each problem is written to files and run through the command. The baselines get the same noisy
labels, with tf-idf for text and standardised values otherwise. cleanlab ranks the labels from the
logistic regression's 5-fold out-of-fold probabilities. Run the held-out half (`--half untouched`)
only once a design is frozen.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse
from cleanlab.rank import get_label_quality_scores
from PIL import Image
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import dump_svmlight_file
from sklearn.decomposition import TruncatedSVD
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.fit_problems import select_natural_shifts, select_problems
from wudabench.cli import main as run_wudabench

# Boosted trees take minutes on wider inputs, which are reduced to this many SVD components.
MAX_BOOSTING_FEATURE_COUNT = 100
# A dense matrix with more columns than this is written as .mat, not as CSV.
MAX_CSV_COLUMN_COUNT = 300


def write_domain(x, labels, stem):
    """Write `x` and `labels` at the path `stem`, in a format that suits them. Return the path."""
    if scipy.sparse.issparse(x):
        path = stem.with_suffix(".svmlight")
        dump_svmlight_file(x, labels, str(path))
    elif x.ndim == 4:
        path = stem
        for index, (image, label) in enumerate(zip(x, labels)):
            class_directory = stem / str(label)
            class_directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(class_directory / f"{index:06}.png")
    elif x.shape[1] > MAX_CSV_COLUMN_COUNT:
        path = stem.with_suffix(".mat")
        scipy.io.savemat(path, {"fts": x, "label": labels})
    else:
        path = stem.with_suffix(".csv")
        table = x if isinstance(x, pd.DataFrame) else pd.DataFrame(x).add_prefix("x")
        table.assign(label=labels).to_csv(path, index=False)
    return path


def run_fit(source, target, method, seed):
    """Return the target predictions of `wudabench fit`, and each source label's error score."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        source_path = write_domain(source.x, source.y, directory / "source")
        # A constant label hides the true ones, and keeps images in their order.
        target_path = write_domain(target.x, np.zeros_like(target.y), directory / "target")
        paths = [f"--source={source_path}", f"--target={target_path}", f"--out={directory}"]
        options = ["--label=label", f"--method={method}", f"--seed={seed}"]
        with contextlib.redirect_stdout(io.StringIO()):
            status = run_wudabench(["fit", *paths, *options])
        assert status == 0
        predictions = pd.read_csv(directory / "predictions.csv").prediction.to_numpy()
        error_scores = pd.read_csv(directory / "suspects.csv").sort_values("row").score.to_numpy()
        return predictions, error_scores


def make_preprocessor(x):
    """Return the baselines' unfitted transformer for inputs like `x`."""
    if scipy.sparse.issparse(x):
        return TfidfTransformer()
    if not isinstance(x, pd.DataFrame):
        return StandardScaler()
    if "text" in x:
        return make_column_transformer((TfidfVectorizer(ngram_range=(1, 2), min_df=2), "text"))
    one_hot_encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    categorical = make_column_selector(dtype_exclude="number")
    numeric = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    return make_column_transformer((one_hot_encoder, categorical), remainder=numeric)


def flatten_images(x):
    return x.reshape(len(x), -1) if x.ndim == 4 else x


def run_baselines(source, target, seed):
    """Return each baseline's target predictions, and cleanlab's error score of each label."""
    source_inputs = flatten_images(source.x)
    preprocessor = make_preprocessor(source_inputs).fit(source_inputs)
    source_features = preprocessor.transform(source_inputs)
    target_features = preprocessor.transform(flatten_images(target.x))

    regression = LogisticRegression(max_iter=300)
    forest = RandomForestClassifier(n_jobs=-1, random_state=seed)
    boosting = HistGradientBoostingClassifier(random_state=seed)
    if source_features.shape[1] > MAX_BOOSTING_FEATURE_COUNT:
        svd = TruncatedSVD(MAX_BOOSTING_FEATURE_COUNT, random_state=seed)
        boosting = make_pipeline(svd, boosting)
    predictions = [
        model.fit(source_features, source.y).predict(target_features)
        for model in (regression, forest, boosting)
    ]

    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    probabilities = cross_val_predict(
        regression, source_features, source.y, cv=folds, method="predict_proba"
    )
    return predictions, -get_label_quality_scores(source.y, probabilities)


def measure_problem(problem, methods, seed):
    """Return all accuracies, the two AUROCs, and the true and estimated noise in percent."""
    source, is_mislabelled, target = problem.generate_data(seed)
    predictions, error_scores = zip(*(run_fit(source, target, method, seed) for method in methods))
    baseline_predictions, cleanlab_scores = run_baselines(source, target, seed)
    accuracies = [
        100 * np.mean(predicted == target.y) for predicted in (*predictions, *baseline_predictions)
    ]
    aurocs = [
        roc_auc_score(is_mislabelled, scores) if is_mislabelled.any() else np.nan
        for scores in (error_scores[0], cleanlab_scores)
    ]
    return [*accuracies, *aurocs, 100 * is_mislabelled.mean(), 100 * error_scores[0].mean()]


def format_row(name, values):
    """Return the Markdown row `name` for the `values` of `measure_problem`."""
    *accuracies, auroc, cleanlab_auroc, true_noise, estimated_noise = values
    best = f"{max(accuracies):.1f}"
    accuracy_texts = [f"{accuracy:.1f}" for accuracy in accuracies]
    cells = [name, *(f"**{text}**" if text == best else text for text in accuracy_texts)]
    cells.append("–" if np.isnan(auroc) else f"{auroc:.3f} / {cleanlab_auroc:.3f}")
    cells.append(f"{estimated_noise:.0f} / {true_noise:.0f}")
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=["development", "untouched"], default="development")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", default="auto,bnet", help="the first also ranks the labels")
    parser.add_argument("--only", default="", help="run the problems whose names contain this text")
    options = parser.parse_args()
    methods = options.methods.split(",")
    header = ["Problem", *methods, "Regression", "Forest", "Boosting"]
    header += ["AUROC, wudabench / cleanlab", "Noise, estimated / true"]
    print("| " + " | ".join(header) + " |\n|---|" + "--:|" * (len(header) - 1))
    rows = []
    held_out = options.half == "untouched"
    for input_type, problem in (*select_problems(held_out), *select_natural_shifts(held_out)):
        name = f"{input_type}: {problem.name}, {problem.noise}"
        if options.only in name:
            runs = [measure_problem(problem, methods, seed) for seed in range(options.seeds)]
            rows.append(np.mean(runs, axis=0))
            print(format_row(name, rows[-1]), flush=True)
    if len(rows) > 1:
        print(format_row("Mean", np.nanmean(rows, axis=0)))


if __name__ == "__main__":
    main()
