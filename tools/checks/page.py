"""Checks that the installed package serves every file of its page, and a completion.

python -m tools.checks.page
"""

import re

from tools import served


def main() -> None:
    with served.tiny_model() as model, served.started(model, "--batch_size=1") as server:
        wanted = [""]
        for name in wanted:
            status, content = server.ask(f"/{name}")
            assert status == 200 and content, f"/{name} gives {status}"
            linked = re.findall(r'(?:href="|src="|from "\./)([\w.]+)"', content.decode())
            wanted += sorted({*linked} - {*wanted})
        assert "page.js" in wanted, wanted
        assert server.ask("/v1/completions", {"prompt": "A"})[0] == 200
    print(f"Served the page with {', '.join(wanted[1:])}, and a completion.")


if __name__ == "__main__":
    main()
