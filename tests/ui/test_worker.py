import sys

import pytest

from workbench.ui.parts import Text, guarded
from workbench.ui.worker import Worker


def test_the_worker_outlives_a_job_that_exits():
    worker, shown = Worker(), Text()
    with pytest.raises(SystemExit):
        worker.submit(sys.exit).result(timeout=10)
    worker.submit(lambda: guarded(lambda: sys.exit("no licence"), shown.say)).result(timeout=10)
    assert shown.value == "SystemExit: no licence"
