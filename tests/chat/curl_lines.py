import json
import re
import shlex

import httpx2


def answers_to_curl_lines(report):
    """Sends each request that a Markdown report gives as a curl command. Streams are left out."""
    commands = [shlex.split(text) for text in re.findall(r"^curl .*?(?=\n```)", report.read_text(), re.M | re.S)]
    bodies = [(words[2], json.loads(words[-1])) for words in commands]
    return [
        httpx2.post(url, json=body, trust_env=False, timeout=600).json()
        for url, body in bodies
        if not body.get("stream")
    ]
