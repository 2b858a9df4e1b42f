# The five source groups of MaLLaM. None of these entries has been run against the live service.
# Read each site's terms, and set crawl.contact, before you crawl. `NAME: null` in a run file removes a source.
sources:
  # Web text
  lowyat:
    recipe: lowyat
    license: The posters' copyright; see the site's terms
  cari:
    recipe: cari
    license: The posters' copyright; see the site's terms
  carigold:
    recipe: carigold
    license: The posters' copyright; see the site's terms
  news:
    recipe: wordpress
    pages:
      - https://www.utusan.com.my/page/{n}/
      - https://www.kosmo.com.my/page/{n}/
    license: The publishers' copyright

  # Code. The dataset is gated: accept its terms on the Hub, and set HF_TOKEN.
  code:
    dataset: bigcode/the-stack-dedup
    folders: [data/python, data/julia, data/c, data/cpp, data/html, data/css, data/javascript, data/go, data/rust,
              data/java, data/sql, data/markdown, data/r, data/dockerfile, data/ruby, data/typescript, data/yaml]
    cap: 10GB
    text_field: content
    id_field: hexsha
    profile: code
    license: Each file's own permissive licence, under the terms of use of The Stack
    credit: BigCode

  # MADLAD-400, Malay
  madlad:
    dataset: allenai/MADLAD-400
    files: data/ms/ms_clean_*.jsonl.gz
    escaped_newlines: true
    license: See the dataset's card
    credit: The authors of MADLAD-400

  # Instructions. MaLLaM's were translated, synthetic and crawled sets; add an entry like this for each of yours.
  instructions:
    dataset: CohereLabs/aya_dataset
    where: {language: Standard Malay}
    prompt_field: inputs
    answer_field: targets
    license: See the dataset's card
    credit: The contributors to Aya

  # Papers
  papers:
    crossref: [malay, malaysia, melayu]
    license: Each paper's own; the licence that Crossref gives is kept with the document
