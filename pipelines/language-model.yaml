name: language-model
source: {type: files, path: corpus, field: text}   # or {type: table, path: corpus.jsonl, field: text}
stages:
  - decode_text                                    # html_text for web pages
  - tokenize: {tokenizer: openai-community/gpt2}   # a model's name, or a .json file
  - pack_tokens: {length: 1024}                    # method: best_fit keeps documents whole
