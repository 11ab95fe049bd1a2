"""tokenpace's pages work in the installed Flower, whichever version that is. No browser is needed."""

import re
import subprocess
import sys

import httpx2

from bench.servers import wait_for

CUSTOMER = "<i>a&b</i>"


def test_flower_serves_the_added_pages_and_lists_tasks_that_it_never_heard_of(open_fleet):
    with open_fleet() as fleet:
        job = fleet.infer.delay("a-private-prompt", customer=CUSTOMER)
        job.get(timeout=60)
        command = [sys.executable, "-c", "from tokenpace.cli.main import main; main()", "flower", "--port", "0"]
        with subprocess.Popen(command, env=fleet.env, stdout=subprocess.PIPE, text=True) as flower:
            try:
                [root] = re.findall(r"http://\S+/", flower.stdout.readline())

                def page(path, **query):
                    reply = httpx2.get(root + path, params=query, follow_redirects=True, timeout=30).raise_for_status()
                    assert "access-control-allow-origin" not in reply.headers
                    assert CUSTOMER not in reply.text and "a-private-prompt" not in reply.text
                    return reply.text

                assert all(">Quota</a>" in page(path) for path in ("tokenpace", "workers", "tasks", "broker"))
                assert "a&amp;b" in page("tokenpace/live", search="a&b")
                assert "a&amp;b" in page("tokenpace/customer", id=CUSTOMER)
                assert 'data-state="done"' in page("tokenpace/task", id=job.id)
                assert "tokenpace_threads " in page("metrics")
                # The task ended before Flower started, so only the ledger can have told it.
                listing = {"draw": 1, "start": 0, "length": 9, "search[value]": "", "order[0][column]": 0}
                listing |= {"columns[0][data]": "name", "order[0][dir]": "asc"}
                wait_for(lambda: job.id in page("tasks/datatable", **listing))
                revoking = httpx2.post(f"{root}api/task/revoke/{job.id}", headers={"Origin": "http://elsewhere.test"})
                assert revoking.status_code == 403
            finally:
                flower.terminate()
        assert flower.returncode == 0
