"""Every key of the saved format, with its type.

A row is ``Key(saved key, name in the code, type)``. The saved key and the type are a promise to
users. To rename a field or an attribute in the code, change only the second column.
docs/contributing.md says how to add a key.
"""

from __future__ import annotations

import math
from numbers import Integral, Real

import numpy as np
from sklearn.base import BaseEstimator

from sklearn_blr.data import Rows
from sklearn_blr.data.cells import Cells
from sklearn_blr.data.columns import ColumnStatistics
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.estimators.state.records import (
    fit_from_saved,
    fit_to_saved,
    kalman_from_saved,
    kalman_to_saved,
    matrix_from_saved,
)
from sklearn_blr.estimators.state.saved_types import (
    ArrayLike,
    Attributes,
    Component,
    Converted,
    DenseOrSparse,
    DictOf,
    Either,
    Instance,
    Key,
    Labels,
    NotNone,
    Nullable,
    Numbers,
    OneOf,
    Parameter,
    Positional,
    Record,
    RecordOr,
    SavedType,
    SequenceOf,
)
from sklearn_blr.families.covariance import Gram, GramCurvature, LowRankCovariance, RowSpace
from sklearn_blr.families.covariance.kronecker import KroneckerBlock
from sklearn_blr.families.covariance.low_rank import LevelCorrelations
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.families.fitted import BernoulliWeights
from sklearn_blr.inference.problem import AccumulatedSite
from sklearn_blr.inference.stream import Stream
from sklearn_blr.inference.stream.summary import Summary
from sklearn_blr.latent.kalman.uncertainty import Excess
from sklearn_blr.latent.mixture_stream import MixtureStream
from sklearn_blr.models.calibrated_outputs import Calibration
from sklearn_blr.priors.correlations import Correlation
from sklearn_blr.priors.marginal import Marginal
from sklearn_blr.result import ValueUncertainty
from sklearn_blr.terms import covariates
from sklearn_blr.terms.encoding import Block, Encoding

FORMAT = 5

# Values that a fit computes. They must be finite, except those that are only reported.

TEXT = Instance(str, "a string")
FLAG = Instance(bool | np.bool_, "True or False")
LABEL = NotNone()
COUNT = Numbers((0,), "iu", least=0)
NUMBER = Numbers((0,))
NOT_NEGATIVE = Numbers((0,), least=0.0)
POSITIVE = Numbers((0,), least=math.ulp(0))
VECTOR = Numbers((1,))
NOT_NEGATIVE_VECTOR = Numbers((1,), least=0.0)
INDICES = Numbers((1,), "iu", least=0)
MATRIX = Numbers((2,))
BLOCKS = Numbers((1, 3))  # square blocks along a diagonal, (blocks, n, n), or the diagonal alone
SYMMETRIC = Converted(BLOCKS, lambda matrix: matrix.entries, matrix_from_saved)
REPORTED = Numbers((0,), finite=False)
REPORTED_VECTOR = Numbers((1,), finite=False)
REPORTED_ARRAY = Numbers((0, 1, 2, 3), finite=False)

# Values that the user gives. Their ranges are left to `fit`.

REAL = Instance(Real, "a number")
INTEGER = Instance(Integral | np.bool_, "an integer")
AUTO_OR_REAL = Instance(str | Real, "'auto' or a number")
AUTO_OR_INTEGER = Instance(str | Integral, "'auto' or an integer")
ARRAY_LIKE = ArrayLike()
DEVICE = Nullable(TEXT)
SEED = Nullable(Either(np.random.RandomState | np.random.Generator, SavedType(), ARRAY_LIKE))


def parameters(**types: SavedType) -> tuple[Key, ...]:
    """Return the keys of constructor parameters, whose names are public and so never change.

    Formats 1 and 2 are older than some of them. A parameter that a file lacks takes its default.
    """
    return tuple(Key(name, name, Parameter(kind), required_from=3) for name, kind in types.items())


# Likelihood, prior and solver objects. One that is not listed is saved too, but not checked.

_GROUP_LABELS = Either(list | tuple, SavedType(), Labels(SavedType()))  # None is a label too.
_MINIBATCH = parameters(schedule=TEXT)
_ADAPTIVE = _MINIBATCH + parameters(curvature_decay=AUTO_OR_REAL)
_SAMPLING = _ADAPTIVE + parameters(initial_curvature=REAL, n_samples=INTEGER)
_MEAN_FIELD = _SAMPLING + parameters(momentum=REAL, spread=AUTO_OR_REAL)
COMPONENT = Component(
    {
        "likelihoods.Beta": parameters(precision=Nullable(REAL)),
        "likelihoods.LogNormal": parameters(scale=Nullable(REAL)),
        "likelihoods.Ordinal": parameters(
            classes=Nullable(_GROUP_LABELS), cut_points=Nullable(ARRAY_LIKE)
        ),
        "likelihoods.Tweedie": parameters(power=Nullable(REAL), dispersion=Nullable(REAL)),
        "likelihoods.Weibull": parameters(shape=Nullable(REAL)),
        "likelihoods.Gamma": parameters(shape=Nullable(REAL)),
        "likelihoods.Gaussian": parameters(scale=Nullable(REAL)),
        "likelihoods.NegativeBinomial": parameters(dispersion=Nullable(REAL)),
        "likelihoods.Quantile": parameters(quantile=REAL),
        "likelihoods.StudentT": parameters(df=Nullable(REAL), scale=Nullable(REAL)),
        "priors.Gaussian": parameters(groups=Nullable(_GROUP_LABELS)),
        "solvers.Adam": _ADAPTIVE + parameters(momentum=REAL, epsilon=REAL),
        "solvers.BayesBiNN": _MINIBATCH + parameters(relaxation=REAL, n_samples=INTEGER),
        "solvers.Dropout": _SAMPLING + parameters(dropout_rate=REAL, max_step=Nullable(REAL)),
        "solvers.IVON": _MEAN_FIELD + parameters(max_step=Nullable(REAL)),
        "solvers.OGD": parameters(radius=AUTO_OR_REAL),
        "solvers.ONS": parameters(radius=AUTO_OR_REAL, initial_precision=REAL),
        "solvers.RMSprop": _ADAPTIVE + parameters(epsilon=REAL),
        "solvers.SGD": _MINIBATCH + parameters(momentum=REAL, preconditioner=Nullable(ARRAY_LIKE)),
        "solvers.Vadam": _MEAN_FIELD,
        "solvers.VOGN": _MEAN_FIELD + parameters(max_step=Nullable(REAL)),
        "solvers.VON": parameters(n_points=AUTO_OR_INTEGER),
    }
)
NAME_OR_COMPONENT = Either(str, TEXT, COMPONENT)

# How X becomes the columns of a model with terms or categories.

_POSITIONS = SequenceOf(tuple, COUNT)
_LEVEL = Nullable(Instance(str | Real, "text or a number"))
FACTOR = Record(
    covariates.Factor,
    Key("name", "name", TEXT),
    Key("columns", "columns", _POSITIONS),
    Key("levels", "levels", SequenceOf(list, Either(tuple, SequenceOf(tuple, _LEVEL), _LEVEL))),
)
NUMERIC_COLUMNS = Record(
    covariates.Numbers, Key("columns", "columns", _POSITIONS), Key("center", "center", NUMBER)
)
INDICATOR = Record(
    covariates.Indicator,
    Key("factor", "factor", FACTOR),
    Key("level", "level", Nullable(COUNT)),
    Key("if_new", "if_new", Nullable(NUMBER)),
    Key("center", "center", NUMBER),
)
SPLINES = Record(
    covariates.Splines,
    Key("column", "column", COUNT),
    Key("knots", "knots", VECTOR),
    Key("heights", "heights", MATRIX),
    Key("is_periodic", "is_periodic", FLAG),
)
_COVARIATE = OneOf({"numbers": NUMERIC_COLUMNS, "indicator": INDICATOR, "splines": SPLINES})
BLOCK = Record(
    Block,
    Key("term", "term", TEXT),
    Key("label", "label", TEXT),
    Key("names", "names", SequenceOf(list, TEXT)),
    Key("prior", "prior", TEXT),
    Key("covariates", "covariates", SequenceOf(tuple, _COVARIATE)),
    Key("factor", "factor", Nullable(FACTOR)),
    Key("mean", "mean", Nullable(VECTOR)),
    Key("std", "std", Nullable(NOT_NEGATIVE_VECTOR)),
)
ENCODING = Record(
    Encoding,
    Key("blocks", "blocks", SequenceOf(tuple, BLOCK)),
    Key("passed", "passed", _POSITIONS),
    Key("terms", "terms", TEXT),
)

# The result of a fit, in scaled coordinates.

COLUMN_STATISTICS = Record(
    ColumnStatistics,
    Key("mean", "mean", VECTOR),
    Key("variance", "variance", NOT_NEGATIVE_VECTOR),
    Key("low", "low", Numbers((1,), finite=False)),  # NaN marks a column with over two values.
    Key("high", "high", Numbers((1,), finite=False)),
    Key("nonzero", "nonzero", Numbers((1,), least=math.ulp(0))),
)
SCALING = Record(
    Scaling,
    Key("columns", "columns", COLUMN_STATISTICS),
    Key("target", "target", Nullable(COLUMN_STATISTICS)),
    Key("intercept", "intercept", FLAG),
    Key("mean_size", "mean_size", POSITIVE),
)
DATA_SITE = Record(
    DataSite,
    Key("anchor", "anchor", VECTOR),
    Key("loss", "loss", NUMBER),
    Key("linear", "linear", VECTOR),
    Key("curvature", "curvature", SYMMETRIC),
)
BERNOULLI_WEIGHTS = Record(
    BernoulliWeights,
    Key("on", "on", VECTOR),
    Key("off", "off", VECTOR),
    Key("index", "index", INDICES),
    Key("probability", "probability", NOT_NEGATIVE_VECTOR),
)
KRONECKER_BLOCK = Record(
    KroneckerBlock,
    Key("unit_basis", "unit_basis", Nullable(MATRIX)),
    Key("input_basis", "input_basis", Nullable(MATRIX)),
    Key("stds", "stds", Numbers((2,), least=0.0)),
    Key("gram", "gram", Numbers((2,), least=0.0)),
)
_ENTRIES = Numbers((1,), "fiub")  # X keeps its own dtype.
_SPARSE_WHITENED_ROWS = Positional(
    data=_ENTRIES, indices=INDICES, indptr=INDICES, factor=VECTOR, offset=VECTOR
)
ROW_SPACE = Record(
    RowSpace,
    Key("stored", "stored", Either(tuple, _SPARSE_WHITENED_ROWS, MATRIX)),
    Key("loadings", "loadings", MATRIX),
    Key("prior_std", "prior_std", VECTOR),
)
ROW_SPACE_FIT = Record(
    dict,
    Key("span", "space", ROW_SPACE),
    Key("mean", "mean", VECTOR),
    Key("prior_precisions", "prior", NOT_NEGATIVE_VECTOR),
)
_STACKED = Numbers((3,))  # one matrix for each output
_LEVEL_COLUMNS = Numbers((2,), "iu", least=0)
LEVEL_CORRELATIONS = Record(
    LevelCorrelations,
    Key("columns", "columns", _LEVEL_COLUMNS),
    Key("matrices", "matrices", Numbers((4,))),
    Key("offsets", "offsets", MATRIX),
    Key("scales", "scales", MATRIX),
)
CORRELATION = Record(
    Correlation, Key("columns", "columns", _LEVEL_COLUMNS), Key("matrix", "matrix", MATRIX)
)
LOW_RANK_COVARIANCE = Record(
    LowRankCovariance,
    Key("stds", "stds", Numbers((2,), least=0.0)),
    Key("root", "root", _STACKED),
    Key("dual", "dual", _STACKED),
    Key("left", "left", Nullable(_STACKED)),
    Key("basis", "basis", Nullable(MATRIX)),
    Key("row_factor", "row_factor", POSITIVE),
    Key("levels", "levels", Nullable(LEVEL_CORRELATIONS)),
)
VALUE_UNCERTAINTY = Record(
    ValueUncertainty,
    Key("names", "names", SequenceOf(tuple, TEXT)),
    Key("root", "root", MATRIX),
    Key("shifts", "shifts", MATRIX),
)
_CLASS_RANKS = Nullable(SequenceOf(tuple, COUNT))
CALIBRATION = Record(
    Calibration,
    Key("factor", "factor", POSITIVE),
    Key("base", "base", VECTOR),
    Key("least_variance", "least_variance", Numbers((0,), least=0), required_from=None),
)
_LIKELIHOOD_PARAMETERS = DictOf(TEXT, POSITIVE)
# A Student-t has a variance only above 2 degrees of freedom.
_NOISE_DOF = Nullable(Numbers((0,), least=math.nextafter(2, 3)))
_UNITS_AND_LIKELIHOOD = (
    Key("scaling", "scaling", SCALING),
    Key("total_weight", "total_weight", POSITIVE),
    Key("n_classes", "n_classes", COUNT),
    Key("likelihood", "likelihood", TEXT),
    Key("link", "link", TEXT),
    Key("likelihood_parameters", "likelihood_values", _LIKELIHOOD_PARAMETERS),
    Key("noise_precision", "noise_precision", POSITIVE),
    Key("noise_dof", "noise_dof", _NOISE_DOF),
)
MARGINAL = Record(
    Marginal,
    Key("name", "name", LABEL),
    Key("log_quantiles", "log_quantiles", VECTOR),
    Key("is_correlation", "is_correlation", FLAG),
)
_INNER_GAUSSIAN = Record(
    dict, Key("mean", "mean", VECTOR), Key("prior_precisions", "prior", NOT_NEGATIVE_VECTOR)
)
_GAUSSIAN = Record(
    dict,
    Key("mean", "mean", VECTOR),
    Key("root", "root", Numbers((3,))),
    Key("in_row_space", "inner", Nullable(_INNER_GAUSSIAN)),
)
# One component of a posterior that integrates over hyperparameters: a Gaussian, or else draws.
_INTEGRATED_COMPONENT = Record(
    dict,
    Key("weight", "weight", POSITIVE),
    Key("gaussian", "gaussian", Nullable(_GAUSSIAN)),
    Key("draws", "draws", Nullable(MATRIX)),
    Key("prior_correlations", "prior_correlations", SequenceOf(tuple, CORRELATION)),
    Key("prior_precisions", "prior_precisions", NOT_NEGATIVE_VECTOR),
    Key("likelihood_parameters", "likelihood_values", _LIKELIHOOD_PARAMETERS),
    Key("noise_precision", "noise_precision", POSITIVE),
    Key("noise_dof", "noise_dof", _NOISE_DOF),
)
_PRIOR_PRECISION = Either(dict, DictOf(Nullable(LABEL), REPORTED_ARRAY), REPORTED_ARRAY)
_FIT_FIELDS = Record(
    dict,
    *_UNITS_AND_LIKELIHOOD,
    Key("n_outputs", "n_outputs", COUNT),
    Key("hidden_layer_sizes", "hidden_layer_sizes", SequenceOf(tuple, COUNT)),
    Key("activation", "activation", TEXT),
    Key("family", "family", TEXT),
    Key("mean", "mean", VECTOR),
    Key("root", "root", BLOCKS),
    Key("switches", "bernoulli", Nullable(BERNOULLI_WEIGHTS)),
    Key("data_site", "data_site", Nullable(DATA_SITE)),
    Key("prior_precisions", "prior_precisions", NOT_NEGATIVE_VECTOR),
    Key("prior_strengths", "prior_scales", DictOf(TEXT, NUMBER)),
    Key("prior_precision", "prior_precision", _PRIOR_PRECISION),
    Key("solver", "solver", TEXT),
    Key("covariance_type", "covariance_type", Nullable(TEXT)),
    Key("elbo", "elbo", Nullable(REPORTED)),
    Key("loss_curve", "loss_curve", REPORTED_VECTOR),
    Key("converged", "converged", FLAG),
    Key("n_rejected", "n_rejected", COUNT),
    Key("prior_center", "prior_mean", Nullable(VECTOR)),
    Key("prior_correlations", "prior_correlations", SequenceOf(tuple, CORRELATION)),
    Key("value_uncertainty", "value_uncertainty", Nullable(VALUE_UNCERTAINTY)),
    Key("class_ranks", "class_ranks", _CLASS_RANKS),
    Key("tangent", "tangent", Nullable(VECTOR)),
    Key("kronecker", "kronecker", Nullable(SequenceOf(tuple, KRONECKER_BLOCK))),
    Key("low_rank", "low_rank", Nullable(LOW_RANK_COVARIANCE)),
    Key("factors", "factors", SequenceOf(tuple, INDICES)),
    Key("calibration", "calibration", Nullable(CALIBRATION)),
    Key("narrowed", "row_space", Nullable(ROW_SPACE_FIT)),
    Key("temperature", "temperature", POSITIVE),
    Key("design_effect", "design_effect", POSITIVE),
    Key("score_variance", "score_variance", Nullable(SYMMETRIC)),
    Key("likelihood_stds", "likelihood_stds", DictOf(TEXT, POSITIVE)),
    Key("marginals", "marginals", Nullable(SequenceOf(tuple, MARGINAL))),
    Key("integrated", "integrated", Nullable(SequenceOf(tuple, _INTEGRATED_COMPONENT))),
)
FIT_RECORD = Converted(_FIT_FIELDS, fit_to_saved, fit_from_saved)
_KALMAN_EXCESS = Record(
    Excess,
    Key("covariance", "covariance", MATRIX),
    Key("variances", "variances", NOT_NEGATIVE_VECTOR),
)
_KALMAN_FIELDS = Record(
    dict,
    *_UNITS_AND_LIKELIHOOD,
    Key("transition", "transition", MATRIX),
    Key("variances", "variances", NOT_NEGATIVE_VECTOR),
    Key("mean", "mean", VECTOR),
    Key("covariance", "covariance", MATRIX),
    Key("elbo", "elbo", REPORTED),
    Key("excess", "excess", Nullable(_KALMAN_EXCESS)),
)
KALMAN_RECORD = Converted(_KALMAN_FIELDS, kalman_to_saved, kalman_from_saved)

# What `partial_fit` keeps between calls.

_CSR = Positional(
    entries=Positional(data=_ENTRIES, indices=INDICES, indptr=INDICES),
    shape=Positional(n_rows=COUNT, n_columns=COUNT),
)
ROWS = Record(
    Rows,
    Key("X", "X", DenseOrSparse(Numbers((2,), "fiub"), _CSR)),
    Key("y", "y", VECTOR),
    Key("weight", "weight", Nullable(NOT_NEGATIVE_VECTOR)),
    Key("offset", "offset", Nullable(VECTOR)),
)
_MATRIX_OR_CSR = DenseOrSparse(MATRIX, _CSR)
GRAM = Record(
    Gram,
    Key("entries", "entries", _MATRIX_OR_CSR),
    Key("factor", "factor", MATRIX),
    Key("signs", "signs", VECTOR),
)
GRAM_CURVATURE = Record(
    GramCurvature,
    Key("gram", "gram", GRAM),
    Key("gains", "gains", Numbers((2,), least=0.0)),
    Key("origin", "origin", VECTOR),
    Key("units", "units", _MATRIX_OR_CSR),
)
STREAM_SITE = Record(
    DataSite,
    *DATA_SITE.keys[:-1],
    Key("curvature", "curvature", RecordOr(GRAM_CURVATURE, SYMMETRIC)),
)
ACCUMULATED_SITE = Record(
    AccumulatedSite,
    Key("site", "site", STREAM_SITE),
    Key("scaling", "scaling", SCALING),
    Key("weight", "weight", NOT_NEGATIVE),
    Key("likelihood_parameters", "likelihood_values", _LIKELIHOOD_PARAMETERS),
    Key("design_effect", "design_effect", POSITIVE),
    Key("score_variance", "score_variance", Nullable(SYMMETRIC)),
)
CELLS = Record(
    Cells,
    Key("kind", "kind", TEXT),
    Key("counts", "counts", Numbers((1,), least=math.ulp(0))),
    Key("squares", "squares", NOT_NEGATIVE_VECTOR),
    Key("labels", "labels", INDICES),
    Key("means", "means", MATRIX),
    Key("covariances", "covariances", Numbers((2, 3))),
)
SUMMARY = Record(
    Summary,
    Key("past", "past", Nullable(ACCUMULATED_SITE)),
    Key("cells", "cells", Nullable(CELLS)),
)
STREAM_STRUCTURE = Record(
    dict,
    Key("likelihood", "likelihood", TEXT),
    Key("solver", "solver", TEXT),
    Key("fit_intercept", "fit_intercept", FLAG),
    Key("likelihood__quantile", "likelihood__quantile", Nullable(REAL)),
    Key("hidden_layer_sizes", "hidden_layer_sizes", SequenceOf(tuple, COUNT)),
    Key("activation", "activation", Nullable(TEXT)),
    Key("covariance_type", "covariance_type", Nullable(TEXT)),
)
STREAM = Record(
    Stream,
    Key("structure", "structure", STREAM_STRUCTURE),
    Key("summary", "summary", SUMMARY),
    Key("recent", "recent", SequenceOf(tuple, ROWS)),  # Only format 3 saved any rows.
    Key("fitted", "result", Nullable(FIT_RECORD)),
    Key("unfitted", "weight_since_refit", NOT_NEGATIVE),
    Key("n_first", "n_first", COUNT),
)

# The state of `BLRRegressor` and `BLRClassifier` has these keys beside "format" and "attributes".

FIT = Record(
    dict,
    Key("record", "fitted", FIT_RECORD),
    Key("likelihood", "likelihood", Parameter(COMPONENT)),
    Key("dtype", "dtype", TEXT),
)
FIT_AND_STREAM = Record(
    dict,
    Key("fit", "fit", Nullable(FIT)),
    Key("stream", "stream", Nullable(STREAM)),
)

# The attributes that those two estimators derive from "fit".
FROM_RESULT = frozenset(
    {
        "_dtype",
        "_deferred",
        "_result",
        "calibration_",
        "coefs_",
        "intercepts_",
        "coef_",
        "coef_std_",
        "converged_",
        "covariance_type_",
        "elbo_",
        "intercept_",
        "intercept_std_",
        "likelihood_",
        "loss_curve_",
        "n_iter_",
        "n_rejected_steps_",
        "posterior_",
        "prior_precision_",
        "solver_",
    }
)

# The attributes that `BLRMixtureOptimizer` takes from its components.
FROM_COMPONENTS = frozenset(
    {
        "classes_",
        "coef_",
        "coef_std_",
        "feature_names_in_",
        "intercept_",
        "intercept_std_",
        "n_features_in_",
        "posterior_",
    }
)

# Metadata routing: for each method, what it does with each argument. A pickled state has the key
# "requests" if the user has set any. A file always has it, beside "estimator" and "state".
REQUESTS = DictOf(TEXT, DictOf(TEXT, Nullable(Instance(bool | str, "True, False or a name"))))

# Each estimator's "attributes".

_FEATURES = (
    Key("n_features_in_", "n_features_in_", COUNT),
    Key("feature_names_in_", "feature_names_in_", Labels(TEXT), required_from=None),
)
_CONVERGENCE = (
    Key("loss_curve_", "loss_curve_", SequenceOf(list, REPORTED)),
    Key("n_iter_", "n_iter_", COUNT),
    Key("converged_", "converged_", FLAG),
)
_ITERATION = parameters(max_iter=AUTO_OR_INTEGER, tol=AUTO_OR_REAL, verbose=INTEGER, device=DEVICE)
_SUPERVISED = _ITERATION + parameters(
    likelihood=NAME_OR_COMPONENT,
    prior=NAME_OR_COMPONENT,
    solver=NAME_OR_COMPONENT,
    prior_precision=Either(
        str, TEXT, Either(dict, DictOf(Nullable(LABEL), ARRAY_LIKE), ARRAY_LIKE)
    ),
    hidden_layer_sizes=ARRAY_LIKE,
    activation=TEXT,
    covariance_type=TEXT,
    learning_rate=AUTO_OR_REAL,
    temperature=REAL,
    batch_size=AUTO_OR_INTEGER,
    half_life=Nullable(REAL),
    fit_intercept=FLAG,
    standardize=FLAG,
    warm_start=FLAG,
    random_state=SEED,
)
_TERMS = Either(
    list, SequenceOf(list, COMPONENT), Either(tuple, SequenceOf(tuple, COMPONENT), COMPONENT)
)
_SUPERVISED += (Key("terms", "terms", Parameter(Nullable(_TERMS)), required_from=5),)
_ENCODING = Key("_encoding", "_encoding", Nullable(ENCODING), required_from=None)
_EM = _ITERATION + parameters(
    n_components=INTEGER,
    covariance_type=TEXT,
    solver=TEXT,
    n_init=INTEGER,
    reg_covar=AUTO_OR_REAL,
    warm_start=FLAG,
    random_state=SEED,
)

_NESTED_ESTIMATOR = Instance(BaseEstimator, "an estimator")  # It saves its own state.
_COLUMN = Nullable(Instance(str | Integral, "a name or an index"))
REGRESSOR = Attributes(
    (
        *_SUPERVISED,
        *parameters(exposure_col=_COLUMN),
        Key("offset_col", "offset_col", Parameter(_COLUMN), required_from=5),
        Key("precision_col", "precision_col", Parameter(_COLUMN), required_from=5),
    ),
    learnt=(
        *_FEATURES,
        _ENCODING,
        Key("_exposure_index", "_exposure_index", Nullable(COUNT), required_from=None),
        Key("_offset_index", "_offset_index", Nullable(COUNT), required_from=None),
        Key("_precision_index", "_precision_index", Nullable(COUNT), required_from=None),
        Key("_targets", "_targets", DictOf(LABEL, _NESTED_ESTIMATOR), required_from=None),
    ),
    fitted_if=("n_features_in_",),
    derived=FROM_RESULT | {"_stream"},
)

_CLASS_WEIGHT = Nullable(Either(str, TEXT, DictOf(LABEL, ARRAY_LIKE)))
CLASSIFIER = Attributes(
    (
        *_SUPERVISED,
        *parameters(class_weight=_CLASS_WEIGHT),
        Key("calibration", "calibration", Parameter(Nullable(TEXT)), required_from=4),
    ),
    learnt=(
        *_FEATURES,
        _ENCODING,
        Key("_class_ranks", "_class_ranks", _CLASS_RANKS, required_from=None),
        Key("classes_", "classes_", Labels(LABEL)),
        Key("_class_weight", "_class_weight", Parameter(_CLASS_WEIGHT)),
    ),
    fitted_if=("n_features_in_",),
    derived=FROM_RESULT | {"_stream"},
)

MIXTURE_OPTIMIZER = Attributes(
    _ITERATION
    + parameters(
        estimator=Nullable(_NESTED_ESTIMATOR),
        n_components=AUTO_OR_INTEGER,
        learn_weights=Either(str, TEXT, FLAG),
        learning_rate=AUTO_OR_REAL,
        temperature=AUTO_OR_REAL,
        random_state=SEED,
    ),
    learnt=(
        Key("estimators_", "estimators_", SequenceOf(list, _NESTED_ESTIMATOR)),
        Key("weights_", "weights_", NOT_NEGATIVE_VECTOR),
        Key("elbo_", "elbo_", Nullable(REPORTED)),
        Key("n_iter_", "n_iter_", COUNT),
        Key("converged_", "converged_", FLAG),
    ),
    fitted_if=("estimators_", "weights_"),
    derived=FROM_COMPONENTS | {"_model"},
)

# Only format 3 saved a young filter's rows.
_FIRST_ROWS = Positional(X=Numbers((2,), "fiub"), y=Numbers((1,), finite=False))  # y may be NaN.
KALMAN_REGRESSOR = Attributes(
    _ITERATION
    + parameters(
        likelihood=NAME_OR_COMPONENT,
        transition=Nullable(ARRAY_LIKE),
        process_noise=Either(str, TEXT, ArrayLike(finite=False)),  # NaN marks one to learn.
        fit_intercept=FLAG,
    ),
    learnt=(
        *_FEATURES,
        *_CONVERGENCE,
        Key("_last", "_record", KALMAN_RECORD),
        Key("_first_rows", "_first_rows", Nullable(_FIRST_ROWS), required_from=None),
        Key("_centering", "_centering", Nullable(MATRIX), required_from=None),
        Key("coef_", "coef_", REPORTED_VECTOR),
        Key("coef_std_", "coef_std_", REPORTED_VECTOR),
        Key("coef_path_", "coef_path_", Numbers((2,), finite=False)),
        Key("coef_path_std_", "coef_path_std_", Numbers((2,), finite=False)),
        Key("intercept_", "intercept_", REPORTED),
        Key("intercept_std_", "intercept_std_", REPORTED),
        Key("intercept_path_", "intercept_path_", REPORTED_VECTOR),
        Key("intercept_path_std_", "intercept_path_std_", REPORTED_VECTOR),
        Key("process_noise_", "process_noise_", REPORTED_VECTOR),
        Key("likelihood_", "likelihood_", Parameter(COMPONENT)),
        Key("elbo_", "elbo_", REPORTED),
    ),
    fitted_if=("n_features_in_", "_last"),
    derived=frozenset({"_window"}),
)

HIDDEN_MARKOV_MODEL = Attributes(
    _EM + parameters(likelihood=TEXT),
    learnt=(
        *_FEATURES,
        *_CONVERGENCE,
        Key("_kind", "_type_names", Positional(likelihood=TEXT, covariance_type=TEXT)),
        # The user may assign to these four.
        Key("startprob_", "startprob_", Parameter(ARRAY_LIKE)),
        Key("transmat_", "transmat_", Parameter(ARRAY_LIKE)),
        Key("means_", "means_", Parameter(ARRAY_LIKE)),
        Key("covariances_", "covariances_", Parameter(ARRAY_LIKE), required_from=None),
        Key("symbols_", "symbols_", Labels(LABEL), required_from=None),
        Key("lower_bound_", "lower_bound_", REPORTED),
    ),
    fitted_if=("n_features_in_", "_kind"),
)

_MIXTURE_STATISTICS = Positional(
    counts=NOT_NEGATIVE_VECTOR,
    means=MATRIX,
    covariances=Numbers((2, 3)),
    covariance_type=TEXT,
    variance_floor=VECTOR,
    prior=Nullable(Positional(mean=VECTOR, count=NUMBER, dof=NUMBER, scatter=MATRIX)),
    weight_prior=Nullable(NUMBER),
)
GAUSSIAN_MIXTURE = Attributes(
    _EM
    + parameters(
        batch_size=AUTO_OR_INTEGER,
        learning_rate=AUTO_OR_REAL,
        weights_init=Nullable(ARRAY_LIKE),
        means_init=Nullable(ARRAY_LIKE),
        precisions_init=Nullable(ARRAY_LIKE),
        weight_concentration_prior=Nullable(ARRAY_LIKE),
        mean_precision_prior=Nullable(ARRAY_LIKE),
        mean_prior=Nullable(ARRAY_LIKE),
        degrees_of_freedom_prior=Nullable(ARRAY_LIKE),
        covariance_prior=Nullable(ARRAY_LIKE),
    ),
    learnt=(
        *_FEATURES,
        *_CONVERGENCE,
        Key("_candidate", "_statistics", _MIXTURE_STATISTICS),
        Key(
            "_explicit_parameters",
            "_explicit_parameters",
            SequenceOf(tuple, TEXT),
            required_from=None,
        ),
        Key(
            "_least_variances",
            "_least_variances",
            Nullable(NOT_NEGATIVE_VECTOR),
            required_from=None,
        ),
        Key(
            "_cells",
            "_stream",
            Converted(CELLS, MixtureStream.saved_cells, MixtureStream),
            required_from=None,
        ),
        Key("weights_", "weights_", NOT_NEGATIVE_VECTOR),
        Key("means_", "means_", MATRIX),
        Key("covariances_", "covariances_", REPORTED_ARRAY),
        Key("precisions_", "precisions_", REPORTED_ARRAY),
        Key("precisions_cholesky_", "precisions_cholesky_", REPORTED_ARRAY),
        Key("lower_bound_", "lower_bound_", REPORTED),
        # Only variational Bayes has these three.
        Key("weight_concentration_", "weight_concentration_", VECTOR, required_from=None),
        Key("mean_precision_", "mean_precision_", VECTOR, required_from=None),
        Key("degrees_of_freedom_", "degrees_of_freedom_", VECTOR, required_from=None),
    ),
    fitted_if=("n_features_in_", "_candidate"),
)

EXPERT_AGGREGATOR = Attributes(
    parameters(loss=TEXT, learning_rate=AUTO_OR_REAL, device=DEVICE),
    learnt=(
        *_FEATURES,
        Key("_loss", "_loss", TEXT),
        Key("_totals", "_totals", Positional(own_loss=NUMBER, gap=NUMBER, n_rows=COUNT)),
        Key(
            "_loss_parts",
            "_loss_parts",
            Positional(largest=VECTOR, rest=VECTOR),
            required_from=None,
        ),
        Key("_first_losses", "_first_losses", Nullable(MATRIX), required_from=None),
        Key("expert_losses_", "expert_losses_", VECTOR),
        Key("weights_", "weights_", NOT_NEGATIVE_VECTOR),
        Key("regret_", "regret_", REPORTED),
    ),
    fitted_if=("n_features_in_", "_totals"),
)

ESTIMATORS = {
    "BLRRegressor": REGRESSOR,
    "BLRClassifier": CLASSIFIER,
    "BLRMixtureOptimizer": MIXTURE_OPTIMIZER,
    "BLRKalmanRegressor": KALMAN_REGRESSOR,
    "BLRHiddenMarkovModel": HIDDEN_MARKOV_MODEL,
    "BLRGaussianMixture": GAUSSIAN_MIXTURE,
    "BLRExpertAggregator": EXPERT_AGGREGATOR,
}
SUPERVISED = ("BLRRegressor", "BLRClassifier")  # Their state also has `FIT_AND_STREAM`.
