"""A health check for an image without curl: fails unless the URL answers with success."""

import sys
import urllib.request

urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sys.argv[1], timeout=4).close()
