"""A server that starts at once, and whose flags choose which of two running engines answers.

Usage: relay.py PORT HEALTHY_URL BROKEN_URL [FLAG...]. It is broken with --trim, unless --reuse is given too.
"""

import os
import subprocess
import sys
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

port, healthy, broken, *words = sys.argv[1:]
flags = {word.partition("=")[0] for word in words}
if "--crash" in flags:
    sys.exit("error: unknown flag")
if "--child" in flags:
    print(os.getpid(), subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid, flush=True)
behind = broken if "--trim" in flags and "--reuse" not in flags else healthy
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        try:
            answer = opener.open(behind + self.path, self.rfile.read(int(self.headers["Content-Length"] or 0)) or None)
        except urllib.error.HTTPError as error:
            answer = error
        self.send_response(answer.status)
        self.end_headers()
        self.wfile.write(answer.read())

    do_POST = do_GET


ThreadingHTTPServer(("127.0.0.1", int(port)), Relay).serve_forever()
