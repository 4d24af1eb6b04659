"""ICON as scikit-learn estimators. They write no file, and leave the random state alone."""

import inspect
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from wilds_icon.adapting.adapt import adapt
from wilds_icon.adapting.again import adapt_again
from wilds_icon.adapting.result import Result, loses_the_old_place
from wilds_icon.adapting.settings import (
    WITHOUT_LABELLED_DATA,
    modality_of,
    modality_without_labelled,
    resolve_adapt,
    with_defaults_for,
    without_labelled_data,
)
from wilds_icon.adapting.threshold import describe_threshold
from wilds_icon.data.dataset import build_datasets
from wilds_icon.data.labels import LabelEncoder, has_label
from wilds_icon.data.readers.arrays import table_of
from wilds_icon.data.readers.memory import (
    as_pandas,
    holds_texts_or_images,
    is_minus_one,
    label_array,
    masked_rows,
    narrowed,
)
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.data.samples import UNKNOWN
from wilds_icon.errors import DataWarning, UserError, listed
from wilds_icon.modalities import MODALITIES, list_samples, modality_named
from wilds_icon.outputs.predict import Outputs, compute_outputs, dataset_for, read_for, reading_for
from wilds_icon.outputs.score_lines import too_few_rows
from wilds_icon.runs.upgrade import open_earlier_pickles
from wilds_icon.runtime.devices import default_torch_settings
from wilds_icon.runtime.seeds import keeping_random_state
from wilds_icon.saved_models import earlier_description, open_as_it_came, open_starting_model

# These belong to a run's folder, or are arguments of `fit`.
NOT_SETTINGS = frozenset({
    "source", "target", "target_labels", "source_labels", "task", "log_dir", "cache_dir", "resume",
    "overwrite", "dry_run", "use_wandb", "unknown",
})  # fmt: skip

open_earlier_pickles()


class InputError(UserError, ValueError):
    """A `UserError` in the form that scikit-learn expects."""


@contextmanager
def _as_estimator() -> Iterator[None]:
    try:
        with keeping_random_state(), default_torch_settings():
            yield
    except UserError as error:
        raise InputError(str(error)) from None


class _Adapter(BaseEstimator):
    """What the two estimators share. A subclass says what its labels are."""

    # With metadata routing on, as skada sets it, a Pipeline passes these on unasked.
    __metadata_request__fit: ClassVar = {"X_target": True, "y_target": True, "sample_domain": True}
    __metadata_request__predict: ClassVar = {"sample_domain": True}
    __metadata_request__predict_proba: ClassVar = {"sample_domain": True}
    __metadata_request__score: ClassVar = {"sample_domain": True}
    _task: ClassVar[str]

    def __init__(
        self,
        model: Any = None,
        *,
        algorithm: str = "ICON",
        recipe: str | None = None,
        freeze_backbone: bool = True,
        n_epochs: int | None = None,
        random_state: Any = 0,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.algorithm = algorithm
        self.recipe = recipe
        self.freeze_backbone = freeze_backbone
        self.n_epochs = n_epochs
        self.random_state = random_state
        self.settings = settings

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def fit(
        self, X: Any, y: Any, X_target: Any = None, y_target: Any = None, sample_domain: Any = None
    ) -> Self:
        """Learn from X and y, and adapt to the new data. With no new data, nothing is adapted.

        The new data is `X_target` or, as in skada, the rows of X whose `sample_domain` is negative.
        Their `y` is never read. With neither, it is the rows whose class is masked by -1.
        `y_target` hands over labels for some of the new data, with None, NaN or -1 for the rest.
        """
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        _refuse_untransformed(X_target)
        X = self._checked(X, reset=True)
        y = label_array(y)
        if hasattr(X, "__len__"):
            check_consistent_length(X, y)
        if sample_domain is None:
            new = masked_rows(y, self._task, has_target=X_target is not None)
        else:
            new = _is_new(X, sample_domain)
        if new.any():
            if X_target is not None or new.all():
                raise ValueError(
                    "With sample_domain, X holds both the labelled data, at 0 or above, and the "
                    "new data, below 0. Leave out X_target."
                )
            X, y, X_target = _rows(X, ~new), narrowed(y[~new]), _rows(X, new)
        elif X_target is not None:
            X_target = self._checked(X_target)
        if X_target is None and y_target is not None:
            raise ValueError("y_target labels the new data. Give X_target or sample_domain too.")
        with _as_estimator():
            self._train(X, *self._learn_labels(y), X_target, y_target)
        return self

    def _train(
        self, X: Any, classes: list[str], labels: np.ndarray, X_target: Any, y_target: Any
    ) -> None:
        flags = self._flags(adapts=X_target is not None)
        modality = modality_of(X, flags)
        config = resolve_adapt(flags, modality)
        first, second = (
            None if x is None else list_samples(modality, UserData(x, config, name), labelled=False)
            for x, name in ((X, "X"), (X_target, "X_target"))
        )
        assert first is not None
        if len(first.ids) < 2:
            raise UserError("X has 1 sample, and needs at least two.")
        given = None
        if second is not None and y_target is not None:
            known = self._given_labels(y_target)
            check_consistent_length(second.ids, known)
            given = known if has_label(known).any() else None
        encoder, earlier = LabelEncoder(self._task, classes, config), earlier_description(config)
        labelled, new = build_datasets(modality, encoder, first, labels, second, given, earlier)
        config = with_defaults_for(config, labelled, new)
        result = adapt(open_starting_model(config, labelled), labelled, new, config)

        self._keep(result)
        chosen = result.chosen
        told, untold = (each.get(config.metric, 0) for each in (chosen.held_out, chosen.as_saved))
        if loses_the_old_place(told, untold):
            warnings.warn(
                f"The two places overlap. On held-out labelled data the model scores {untold:.2f}, "
                f"and {told:.2f} if told the place. For rows from the old place, give "
                f"sample_domain=0.",
                DataWarning,
                stacklevel=3,
            )

    def _keep(self, result: Result) -> None:
        chosen = result.chosen
        self.model_, self.estimate_, self.verdict_ = chosen.model, chosen.estimate, result.verdict
        self._reading = reading_for(self.model_.description, {})
        if self._task == "classification":
            self.scores_, self.threshold_ = result.class_scores(), describe_threshold(chosen)
            _warn_of_few_rows(self.threshold_)

    def _flags(self, *, adapts: bool) -> dict[str, Any]:
        settings = dict(self.settings or {})
        if refused := sorted(NOT_SETTINGS & settings.keys()):
            raise UserError(f"An estimator has no setting {listed(refused)}. See api.adapt.")
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = np.random.default_rng(seed).integers(2**32)
        names = ("model", "algorithm", "recipe", "n_epochs", "min_recall")
        own = {name: getattr(self, name, None) for name in names}
        flags = {name: value for name, value in own.items() if value is not None}
        flags |= {"freeze_backbone": self.freeze_backbone, "seed": int(seed), **settings}
        if not adapts:
            flags = {k: x for k, x in flags.items() if not k.startswith("icon_")}
            flags |= {"algorithm": "ERM", "select": "last", "align": False, "verdict": False}
            flags |= dict.fromkeys(("ensemble", "estimate", "calibrate"), False)
            if flags.get("recipe") == "robust":  # whose baseline is that of `paper`
                flags["recipe"] = "paper"
        return flags | {"task": self._task}

    def _checked(self, X: Any, *, reset: bool = False) -> Any:
        """Check an array as scikit-learn does, and name its columns as those of `fit` were."""
        if reset:
            for name in ("n_features_in_", "feature_names_in_"):
                self.__dict__.pop(name, None)
        X = as_pandas(X)
        if holds_texts_or_images(X) or any(x.recognises_object(X) for x in MODALITIES.values()):
            return X
        if hasattr(X, "toarray"):
            with _as_estimator():
                X = table_of(X, "X").to_numpy()
        if not isinstance(X, pd.DataFrame):
            has_words = _has_words(X)
            kind = object if has_words else np.float64
            X = check_array(X, dtype=kind, ensure_all_finite=not has_words and "allow-nan")
            count = getattr(self, "n_features_in_", X.shape[1])
            if X.shape[1] != count:
                raise ValueError(
                    f"X has {X.shape[1]} features, but {type(self).__name__} is expecting {count} "
                    f"features as input."
                )
            X = pd.DataFrame(X, columns=getattr(self, "feature_names_in_", None)).infer_objects()
        if reset:
            self.n_features_in_ = X.shape[1]
            if all(isinstance(name, str) for name in X.columns):
                self.feature_names_in_ = np.asarray(X.columns, object)
        return X

    def _scores(self, X: Any, sample_domain: Any, *, decided: bool = False) -> np.ndarray:
        """Return the model's probabilities or numbers, or what it has `decided`.

        Each row gets the model for its domain.
        """

        def part(outputs: Outputs) -> np.ndarray:
            return outputs.decisions() if decided else outputs.scores

        check_is_fitted(self)
        X = self._checked(X)
        new = None if sample_domain is None else _is_new(X, sample_domain)
        with _as_estimator():
            listing = read_for(self.model_, X, self._reading, "X")
            if new is None:
                return part(compute_outputs(self.model_, listing, self._reading))
            found = [
                compute_outputs(
                    self.model_.for_domain(name), listing.only(rows), self._reading, domain=name
                )
                for name, rows in (
                    ("source", np.flatnonzero(~new)),
                    ("target", np.flatnonzero(new)),
                )
                if len(rows)
            ]
        return np.concatenate([part(x) for x in found])[new.argsort(kind="stable").argsort()]

    def _score(self, metric: Any, X: Any, y: Any, weights: Any, sample_domain: Any) -> float:
        """Apply a metric to the rows whose `y` is not masked."""
        predicted, y = self.predict(X, sample_domain), label_array(y)
        check_consistent_length(predicted, y, weights)
        masked = pd.isna(y).reshape(len(y), -1).all(1) | self._masked(y, sample_domain)
        if masked.all():
            raise ValueError("Every label in y is masked, so there is nothing to score.")
        weights = None if weights is None else np.asarray(weights)[~masked]
        return float(metric(narrowed(y[~masked]), predicted[~masked], sample_weight=weights))

    def _masked(self, y: np.ndarray, sample_domain: Any) -> np.ndarray:
        """Find the rows in which -1 stands for no label."""
        marked, classes = is_minus_one(y), getattr(self, "classes_", None)
        if classes is not None and not is_minus_one(classes).any():
            return marked
        new = _is_new(y, 0 if sample_domain is None else sample_domain)
        if new.any() and not new.all() and marked[new].all():
            if classes is None:
                return new
            raise ValueError(
                "-1 is a class, and y is -1 in every row of the new data. If that masks them, "
                "use NaN instead. If those are their labels, score the new data on its own."
            )
        return np.zeros(len(y), bool)

    def predict(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        raise NotImplementedError

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _learn_labels(self, y: Any) -> tuple[list[str], np.ndarray]:
        """Return the names of the outputs, and `y` in the form of data/labels.py."""
        raise NotImplementedError

    def _given_labels(self, y_target: Any) -> np.ndarray:
        raise NotImplementedError


class ICONClassifier(ClassifierMixin, _Adapter):
    """Learns classes from labelled data, and adapts to unlabelled data from another place.

    X may be an array, a sparse matrix, any library's data frame, or a list of texts, of PIL images
    or of images' paths.

    Parameters
    ----------
    model : a timm or Hugging Face name, a model's folder, a run's folder, or an `nn.Module`. The
        default depends on the kind of X. A table needs none, and no download.
    algorithm : "ICON", or a baseline such as "ERM", which ignores the new data.
    recipe, freeze_backbone, n_epochs : as the flags of `wilds-icon adapt`.
    random_state : the seed, a generator to draw it from, or None for a new one at each `fit`.
    settings : any other flags of `wilds-icon adapt`, such as `{"image_size": 112}`.
    min_recall : such as `{"ill": 0.9}`. `predict` then finds that share of the class, by a
        threshold that is set on held-out rows. `predict_proba` stays true.

    Attributes
    ----------
    classes_ : the labels, in the order of the columns of `predict_proba`.
    model_ : the torch model.
    estimate_ : the estimated `accuracy` on the new data, from `low` to `high`, or None.
    verdict_ : whether adapting seems to have helped (`outcome`) and why (`reason`), or None.
    scores_ : each class's recall and precision, the balanced accuracy and the AUC: on held-out rows
        (`source_val`) and, by cross-validation, on 30 or more labels in `y_target` (`given`).
    threshold_ : with `min_recall`, the range of the recall, from `low` to `high`, or else None.
    """

    _task = "classification"
    min_recall: Mapping[Any, float] | None = None  # an older pickle has none of its own

    def __init__(
        self,
        model: Any = None,
        *,
        algorithm: str = "ICON",
        recipe: str | None = None,
        freeze_backbone: bool = True,
        n_epochs: int | None = None,
        random_state: Any = 0,
        settings: Mapping[str, Any] | None = None,
        min_recall: Mapping[Any, float] | None = None,
    ) -> None:
        super().__init__(
            model,
            algorithm=algorithm,
            recipe=recipe,
            freeze_backbone=freeze_backbone,
            n_epochs=n_epochs,
            random_state=random_state,
            settings=settings,
        )
        self.min_recall = min_recall

    def _learn_labels(self, y: Any) -> tuple[list[str], np.ndarray]:
        y = column_or_1d(y, warn=True)
        if pd.isna(y).any():
            raise ValueError("Input y contains NaN. Rows without a label belong in X_target.")
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {listed(self.classes_)}, and needs two.")
        return [str(name) for name in self.classes_], labels

    def _given_labels(self, y_target: Any) -> np.ndarray:
        given = pd.Series(np.asarray(y_target, object))
        if -1 in self.classes_.tolist() and given.notna().all():
            raise ValueError("-1 is a class, so in y_target mark unknown labels with None or NaN.")
        labels = pd.Index(self.classes_, dtype=object).get_indexer(given)
        new = given[(labels == UNKNOWN) & given.notna() & ~given.isin([-1, "-1"])]
        if len(new):
            raise ValueError(f"y_target has labels that y lacks: {listed(new.unique())}.")
        return labels

    def adapt(self, X_new: Any, y_new: Any = None) -> Self:
        """Adapt the fitted model to more new data, without the labelled data.

        It stays right for the places that it has seen. `y_new` is as `y_target` in `fit`. An
        estimator that is not fitted starts from its `model`, a finished run or a classifier.
        """
        is_fitted = self.__sklearn_is_fitted__()
        X_new = self._checked(X_new, reset=not is_fitted)
        with _as_estimator():
            flags = self._flags(adapts=True)
            if is_fitted:  # these were about learning from the labelled data
                of_fit = (*WITHOUT_LABELLED_DATA, "select")
                flags = {k: x for k, x in flags.items() if k not in of_fit and "icon_" not in k}
                model, flags = self.model_, without_labelled_data(flags | {"model": "(fitted)"})
                config = resolve_adapt(flags, modality_named(model.description["input"]))
            else:
                flags = without_labelled_data(flags)
                config = resolve_adapt(flags, modality_without_labelled(X_new, flags))
                model = open_as_it_came(config, X_new)
                are_numbers = all(name.isdigit() for name in model.classes)
                self.classes_ = np.array(model.classes).astype(int if are_numbers else object)
            reading = reading_for(model.description, {})
            new = dataset_for(model, read_for(model, X_new, reading, "X_new"), reading, "auto")
            if y_new is not None:
                known = self._given_labels(y_new)
                check_consistent_length(new.ids, known)
                new = replace(new, labels=new.in_row_order(known)) if (known >= 0).any() else new
            self._keep(adapt_again(model, new, config)[0])
        return self

    def predict_proba(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """Return each class's probability.

        The model tells which place each row is from, unless `sample_domain` says: below 0 for the
        new place.
        """
        return self._scores(X, sample_domain)

    def predict(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """Return the likeliest class of each sample, or that of `min_recall` by its threshold."""
        places = self._scores(X, sample_domain, decided=True)
        return self.classes_[places]

    def score(self, X: Any, y: Any, sample_weight: Any = None, sample_domain: Any = None) -> float:
        """Return the accuracy, on the rows whose label is not masked by -1, None or NaN."""
        return self._score(accuracy_score, X, y, sample_weight, sample_domain)


class ICONRegressor(RegressorMixin, _Adapter):
    """Learns a number from labelled data, and adapts to unlabelled data from another place.

    The parameters are those of `ICONClassifier`, but for `min_recall`. In `y_target`, only NaN or
    None means unknown.
    """

    _task = "regression"

    def _learn_labels(self, y: Any) -> tuple[list[str], np.ndarray]:
        y = check_array(
            column_or_1d(y, warn=True), ensure_2d=False, dtype=np.float64, input_name="y"
        )
        return ["y"], y

    def adapt(self, X_new: Any, y_new: Any = None) -> Self:
        """Refuse: only a classifier can be adapted without its labelled data."""
        raise InputError(
            "A regression cannot be adapted without its labelled data. Call fit(X, y, X_target)."
        )

    def _given_labels(self, y_target: Any) -> np.ndarray:
        return column_or_1d(np.asarray(y_target, np.float64))

    def predict(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """Return each sample's number. `sample_domain` is as in `ICONClassifier.predict_proba`."""
        return self._scores(X, sample_domain)[:, 0]

    def score(self, X: Any, y: Any, sample_weight: Any = None, sample_domain: Any = None) -> float:
        """Return R squared, on the rows whose amount is not masked."""
        return self._score(r2_score, X, y, sample_weight, sample_domain)


def _warn_of_few_rows(threshold: Mapping[str, Any] | None) -> None:
    if threshold and threshold.get("rows", 0) < threshold.get("rows_needed", 0):
        warnings.warn(too_few_rows(threshold), DataWarning, stacklevel=5)


def _refuse_untransformed(X_target: Any) -> None:
    """Refuse an `X_target` that a Pipeline has handed past the steps which transformed X.

    Nothing in the data shows that for certain, so this looks for the Pipeline among the callers.
    """
    for frame, _ in () if X_target is None else traceback.walk_stack(inspect.currentframe()):
        call = inspect.getargvalues(frame)
        pipeline = call.locals.get("self")
        if not (isinstance(pipeline, Pipeline) and call.keywords):
            continue
        if "X_target" in (pipeline.transform_input or ()):
            continue
        *steps, (name, _) = pipeline.steps
        transforms = any(step not in (None, "passthrough") for _, step in steps)
        if transforms and any(x is X_target for x in call.locals[call.keywords].values()):
            raise ValueError(
                "A Pipeline transforms X but not X_target, so the two would not be comparable. "
                "Give it both as X, with -1 as the new rows' y and sample_domain:\n"
                "  new = np.full(len(X_new), -1)\n"
                "  pipeline.fit(np.r_[X, X_new], np.r_[y, new], "
                f"{name}__sample_domain=np.r_[np.ones(len(X)), new])\n"
                "Join DataFrames with pd.concat. With metadata routing, the argument is plain "
                'sample_domain, or Pipeline(..., transform_input=["X_target"]) will do.'
            )


def _is_new(X: Any, sample_domain: Any) -> np.ndarray:
    """Say which rows are new data. One number stands for all of them."""
    if np.ndim(sample_domain) == 0:
        return np.full(len(X), sample_domain < 0)
    check_consistent_length(X, sample_domain)
    return column_or_1d(sample_domain) < 0


def _rows(data: Any, chosen: np.ndarray) -> Any:
    """Take the rows of a mask. A list keeps its class, by which a modality may recognise it."""
    if chosen.all():
        return data
    rows = _safe_indexing(data, np.flatnonzero(chosen))
    return type(data)(rows) if isinstance(data, list) else rows


def _has_words(X: Any) -> bool:
    cells = np.asarray(X)
    return cells.dtype.kind in "OUS" and any(isinstance(cell, str) for cell in cells.flat)
