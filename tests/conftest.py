import gc
import os

from hypothesis import HealthCheck, settings

QUICK = settings(derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.register_profile("quick", QUICK, max_examples=100)
settings.register_profile("thorough", QUICK, max_examples=5000, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# With models and vocabularies loaded, Python's usual pace of collection takes a tenth of the run.
gc.set_threshold(100_000)
