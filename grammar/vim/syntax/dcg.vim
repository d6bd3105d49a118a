" Written by `python -m dcgl.grammar.generate`. Do not edit.
if exists("b:current_syntax")
  finish
endif

syntax iskeyword @,48-57,_,192-255
syntax match dcgDelimiter ;\v[()\[\],.];
syntax match dcgOperator ;\v\<-\>?|-[>-]|\.\.|[=!<>]\=|[-+*/^=<>|~@];
syntax match dcgName ;\v\K\k*|`[^`]+`;
syntax match dcgCall ;\v\K\k*\(@=;
syntax match dcgFamily ;\v%(Input|Normal|LogNormal|Laplace|StudentT|AsymmetricLaplace|Exponential|Gamma|Beta|Uniform|Empirical|Poisson|NegativeBinomial|Bernoulli|Categorical|Ordinal|Point|Truncated|Flow|Mixture|Compound|Event)>;
syntax match dcgBuiltIn ;\v%(E|P|density|logdensity|quantile|median|var|sd|sample|sum|mean|argmin|argmax|min|max|exp|log|sqrt|abs|round|floor|sigmoid|logit|tanh|sin|cos|do)>%(\s*\()@=;
syntax match dcgNumber ;\v%(\d+%(\.\d+)?|\.\d+)%([eE][+-]?\d+)?;
syntax match dcgString ;\v"[^"]*"|'[^']*';
syntax match dcgComment ;\v#.*;
syntax match dcgConstant ;\v%(true|false)>;
syntax match dcgKeyword ;\v%(if|not)>\s*;
syntax match dcgKeyword ;\v%(\k|[)\]"'`])@4<=\s*%(and|assuming|censored|cluster|else|encoding|for|from|in|missing|or|panel|regime|sheet|survey|then|time|weight|where|with)>\s*;
syntax match dcgKeyword ;\v^\s+%(and|assuming|censored|cluster|else|encoding|for|from|in|missing|or|panel|regime|sheet|survey|then|time|weight|where|with)>\s+%([^ \t#=,<>!~|)\]*/+^])@=%(-[ \t>-])@!;
syntax match dcgStatement ;\v^\s*%(data|node|latent|group|confounder|edge|forbid|tiers|param|set|query|def|import|assert|assume|policy)>\s+%([^ \t#=,<>!~|)\]*/+^])@=%(-[ \t>-])@!;

highlight default link dcgDelimiter Delimiter
highlight default link dcgOperator Operator
highlight default link dcgCall Function
highlight default link dcgFamily Type
highlight default link dcgBuiltIn Special
highlight default link dcgNumber Number
highlight default link dcgString String
highlight default link dcgComment Comment
highlight default link dcgConstant Boolean
highlight default link dcgKeyword Keyword
highlight default link dcgStatement Statement

let b:current_syntax = "dcg"
