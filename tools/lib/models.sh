# shellcheck shell=bash
# Sourced, after install.sh, by the scripts that compare a pretrained model with PyTorch's.

# Installs PyTorch and transformers in $CACHE/transformers, and downloads distilgpt2 from Hugging
# Face to $CACHE/distilgpt2.
install_distilgpt2() {
  conda_install "$CACHE/transformers" pytorch-cpu transformers numpy || return 1
  [[ -e $CACHE/distilgpt2/model.safetensors ]] && return 0
  say "downloading distilbert/distilgpt2 into $CACHE/distilgpt2"
  timeout 1800 "$CACHE/transformers/bin/python" -c 'import sys, huggingface_hub as hub
for name in "config.json", "model.safetensors":
    hub.hf_hub_download("distilbert/distilgpt2", name, local_dir=sys.argv[1])' "$CACHE/distilgpt2"
}
