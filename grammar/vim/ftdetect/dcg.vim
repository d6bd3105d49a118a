autocmd BufNewFile,BufRead *.dcg setfiletype dcg
