import json
import re
import shlex

import httpx2


def answers_to_curl_lines(report):
    """Sends each request that a Markdown report gives as a curl command."""
    commands = [shlex.split(text) for text in re.findall(r"^curl .*?(?=\n```)", report.read_text(), re.M | re.S)]
    return [
        httpx2.post(words[2], json=json.loads(words[-1]), trust_env=False, timeout=600).json() for words in commands
    ]
