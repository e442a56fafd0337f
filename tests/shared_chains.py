"""Many tests fit the same small table, and its Markov chains take most of their time.

The chains' seed is fixed, so inputs that are equal bit for bit give the same draws.
"""

import copy
import pickle
import threading

import joblib

from sklearn_blr.inference.integration.sampled import sampled_posterior

_MOST_RESULTS = 128
_RESULTS = {}  # The one that was used last comes last.
_LOCK = threading.Lock()


class SharedChains:
    """Stands for `sampled_posterior` in one test.

    If the test asks for the same draws twice, the chains do run. A test that two fits agree
    therefore compares two runs. A test that compares none may set `repeats_run` to False.
    """

    def __init__(self):
        self.repeats_run = True
        self._seen = set()

    def __call__(self, *arguments, **keywords):
        try:
            key = joblib.hash((arguments, keywords))
        except (pickle.PicklingError, AttributeError, TypeError):  # as for a local likelihood
            return sampled_posterior(*arguments, **keywords)
        with _LOCK:
            result = None if self.repeats_run and key in self._seen else _RESULTS.get(key)
            self._seen.add(key)
        result = copy.deepcopy(result) or sampled_posterior(*arguments, **keywords)
        with _LOCK:
            _RESULTS.pop(key, None)
            _RESULTS[key] = copy.deepcopy(result)
            if len(_RESULTS) > _MOST_RESULTS:
                del _RESULTS[next(iter(_RESULTS))]
        return result
