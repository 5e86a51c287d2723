name: text
source: {type: files, path: html, field: text}
stages:
  - html_text                    # the page's main text
  - tokenize: {tokenizer: openai-community/gpt2, max_length: 1024}   # a model's name, or a .json file
  - embed: {width: 768, random_table: true}   # for timing only; to train, give `table: FILE.npy` instead
