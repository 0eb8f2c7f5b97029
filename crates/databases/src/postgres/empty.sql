-- Drops all that the connected database holds, so that a dump can be run in it. Another user's extension stays.
DO $empty$
DECLARE
    statements text[];
    statement text;
BEGIN
    WITH schemas AS (
        SELECT oid, nspname FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname <> 'information_schema'
    ), objects (rank, class, id) AS (
        SELECT 1, 'pg_event_trigger'::regclass, oid FROM pg_event_trigger
        UNION ALL SELECT 2, 'pg_publication', oid FROM pg_publication
        UNION ALL SELECT 3, 'pg_extension', oid FROM pg_extension WHERE oid >= 16384 AND pg_has_role(extowner, 'USAGE')
        UNION ALL SELECT 4, 'pg_cast', oid FROM pg_cast WHERE oid >= 16384
        UNION ALL SELECT 4, 'pg_foreign_server', oid FROM pg_foreign_server
        UNION ALL SELECT 4, 'pg_foreign_data_wrapper', oid FROM pg_foreign_data_wrapper
        UNION ALL SELECT 5, classid, objid FROM pg_depend
            WHERE refclassid = 'pg_namespace'::regclass AND refobjid IN (SELECT oid FROM schemas) AND deptype = 'n'
                AND classid <> 'pg_extension'::regclass
        UNION ALL SELECT 6, 'pg_namespace', oid FROM schemas WHERE nspname <> 'public'
    )
    SELECT array_agg(
        format('DROP %s IF EXISTS %s CASCADE', replace(replace(type, '-', ' '), ' object', ''), identity) ORDER BY rank, id
    ) INTO statements
    FROM objects, pg_identify_object(class, id, 0)
    WHERE NOT EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = id AND objsubid = 0 AND deptype IN ('e', 'i')
        AND refobjid <> id);
    FOREACH statement IN ARRAY coalesce(statements, '{}') LOOP
        EXECUTE statement;
    END LOOP;
    PERFORM lo_unlink(oid) FROM pg_largeobject_metadata;
    EXECUTE format('ALTER DATABASE %I RESET ALL', current_database());

    -- Default privileges would be added to those of everything that the dump makes.
    SELECT array_agg(format(
        'ALTER DEFAULT PRIVILEGES FOR ROLE %s %s %s %s ON %s %s %s',
        defaclrole::regrole, 'IN SCHEMA ' || nullif(defaclnamespace, 0)::regnamespace, verb, privilege_type, kind,
        preposition, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')
    ) ORDER BY verb DESC) INTO statements
    FROM pg_default_acl
        JOIN (VALUES ('r', 'r', 'TABLES'), ('S', 's', 'SEQUENCES'), ('f', 'f', 'FUNCTIONS'), ('T', 'T', 'TYPES'),
            ('n', 'n', 'SCHEMAS')) AS kinds (code, usual_code, kind) ON code = defaclobjtype::text,
        LATERAL (VALUES ('REVOKE', 'FROM', defaclacl),
            ('GRANT', 'TO', CASE WHEN defaclnamespace = 0 THEN acldefault(usual_code::"char", defaclrole) END)
        ) AS steps (verb, preposition, list),
        aclexplode(nullif(list, '{}'))
    WHERE pg_has_role(defaclrole, 'USAGE');
    FOREACH statement IN ARRAY coalesce(statements, '{}') LOOP
        EXECUTE statement;
    END LOOP;

    -- A dump expects the schema `public` as a new database has it.
    IF to_regnamespace('public') IS NULL THEN
        CREATE SCHEMA public;
    END IF;
    IF pg_has_role((SELECT nspowner FROM pg_namespace WHERE nspname = 'public'), 'USAGE') THEN
        FOR statement IN
            SELECT format('REVOKE ALL ON SCHEMA public FROM %s CASCADE', coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'))
            FROM pg_namespace, aclexplode(nspacl) WHERE nspname = 'public' AND grantee <> nspowner
        LOOP
            EXECUTE statement;
        END LOOP;
        COMMENT ON SCHEMA public IS 'standard public schema';
        IF current_setting('server_version_num')::int >= 150000 THEN
            GRANT USAGE ON SCHEMA public TO PUBLIC;
            ALTER SCHEMA public OWNER TO pg_database_owner;
        ELSE
            GRANT ALL ON SCHEMA public TO PUBLIC;
        END IF;
    END IF;
END
$empty$;
