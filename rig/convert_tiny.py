"""Runs llama.cpp's converter on many tiny models in one process. Usage: convert_tiny.py CONVERTER FOLDER...

They all have the start of SmolLM2's vocabulary. The converter knows a tokenizer only whole, and wants SentencePiece for
some architectures, so that choice is made for it. Tensors and settings are converted as they always are.
"""

import runpy
import sys
from pathlib import Path

script, *folders = sys.argv[1:]
sys.path.insert(0, str(Path(script).parent))
converter = runpy.run_path(script)

for folder in folders:
    settings = converter["ModelBase"].load_hparams(Path(folder), False)
    kind = converter["get_model_class"](converter["get_model_architecture"](settings, converter["ModelType"].TEXT))
    kind.set_vocab = kind._set_vocab_gpt2
    kind.get_vocab_base_pre = lambda *_: "smollm"
    # llama.cpp expects Phi-3's own tokens in a model of that name.
    sys.argv = [script, folder, "--model-name", "tiny", "--outtype", "f32", "--outfile", f"{folder}.gguf"]
    converter["main"]()
    if Path(folder, "preprocessor_config.json").exists():
        sys.argv = [script, folder, "--mmproj", "--outtype", "f32", "--outfile", f"{folder}.mmproj.gguf"]
        converter["main"]()
