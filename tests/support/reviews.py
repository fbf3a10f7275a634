"""The submissions in fixtures/reviews, and a hub with the models that they name."""

import json
import runpy
from types import SimpleNamespace

from safetensors.numpy import save
from werkzeug import Response

from support.challenges import ROOT
from support.hub import REVISION, Hub

fixtures = SimpleNamespace(**runpy.run_path(str(ROOT / "fixtures/reviews/build.py")))
SERVE = ("submission/serve.sh", 2, "exec python3")
"""A true citation of any of them."""


class Models(Hub):
    def __init__(self, server, material):
        super().__init__(server, material.model)

        def repo(seed, **config):
            weights = save(material.weights(seed))
            return {"config.json": json.dumps(config).encode(), "model.safetensors": weights}

        self.repos = {
            "example/general": repo(fixtures.GENERAL),
            "example/specialist": repo(fixtures.SPECIALIST),
            "example/small-lm": repo(fixtures.SPECIALIST, medusa_num_heads=1),
        }

    def _answer(self, request):
        for repo, files in self.repos.items():
            if request.path == f"/api/models/{repo}/tree/{REVISION}":
                return self._json([self._entry(*item) for item in files.items()])
            if response := self._file(repo, files, request):
                return response
        return Response(status=404)
