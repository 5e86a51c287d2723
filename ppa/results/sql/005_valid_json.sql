-- JSON that holds a lone surrogate, from a name that is not UTF-8, gets it spelled out as text.
-- Escaped backslashes and proper pairs are set aside meanwhile, as control characters.
CREATE TEMP MACRO spelled_out(json) AS
    replace(replace(regexp_replace(regexp_replace(replace(json, '\\', chr(1)),
        '\\u(d[89ab]..)\\u(d[c-f]..)', chr(2) || '\1' || chr(2) || '\2', 'g'),
        '\\u(d[89a-f]..)', '\\\\u\1', 'g'),
        chr(2), '\u'), chr(1), '\\');

UPDATE _runs SET options = spelled_out(options), spec = spelled_out(spec)
WHERE NOT json_valid(options) OR NOT json_valid(spec);

DROP MACRO spelled_out;
